"""Internal utilities that do not depend on graphs."""
