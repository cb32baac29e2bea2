"""Integer arithmetic."""


def ceil_divide[Integer](dividend: Integer, divisor: int | Integer) -> Integer:
    """Return `dividend / divisor`, rounded up. The operands may be integers, arrays or graph variables."""
    return -(-dividend // divisor)  # type: ignore[operator]
