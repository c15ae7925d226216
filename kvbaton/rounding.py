"""Integer division and rounding."""


def cdiv(count: int, size: int) -> int:
    """Returns how many blocks of `size` it takes to hold `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    """Returns the least multiple of `size` that is at least `count`."""
    return count + -count % size


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
