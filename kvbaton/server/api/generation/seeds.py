"""Gives each choice a seed of its own, which repeats that choice when a request asks for it alone."""

import hashlib
import secrets

SEED_BITS = 48  # of the seeds that we make; JavaScript's numbers hold them exactly
DRAW_SEED = -1  # what llama.cpp's clients send for no seed


def choice_seeds(seed: int | None, num_choices: int) -> list[int]:
    """Returns the seeds of one prompt's choices. The first is the request's own, or else is drawn.

    The others are hashed from the first, so that requests with neighbouring seeds share no sample.
    """
    first = secrets.randbits(SEED_BITS) if seed is None or seed == DRAW_SEED else seed
    return [first, *(_derived_seed(first, index) for index in range(1, num_choices))]


def _derived_seed(first: int, index: int) -> int:
    digest = hashlib.blake2b(f"{first} {index}".encode(), digest_size=SEED_BITS // 8).digest()
    return int.from_bytes(digest, "little")
