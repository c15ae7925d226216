"""Integer division and rounding."""


def cdiv(count: int, size: int) -> int:
    """How many blocks of `size` it takes to hold `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return count + -count % size


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
