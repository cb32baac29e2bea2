"""Graph rewrites that run before tracing."""
