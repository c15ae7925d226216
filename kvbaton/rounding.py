"""Integer division and rounding, upwards."""


def cdiv(count: int, size: int) -> int:
    """How many blocks of `size` it takes to hold `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return count + -count % size
