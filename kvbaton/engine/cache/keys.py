"""Computes a page's key, which is a hash chain over the tokens up to the page's end.

    weights_id = digest(fingerprint)
    start      = digest(weights_id + cache_salt)
    key 0      = digest(start + tokens of page 0)
    key 1      = digest(key 0 + tokens of page 1)

Stores are addressed by these keys, so this is a stored format.
"""

import hashlib
from array import array
from collections.abc import Iterator

DIGEST_BYTES = 20


def digest(content: bytes, size: int = DIGEST_BYTES) -> bytes:
    return hashlib.blake2b(content, digest_size=size).digest()


def hasher(content: bytes) -> hashlib.blake2b:
    """Begins a `digest` that more content can be added to."""
    return hashlib.blake2b(content, digest_size=DIGEST_BYTES)


def chain_start(weights_id: bytes, salt: str, private_to: str | None = None) -> bytes:
    """Returns the key that precedes a sequence's first page.

    A chain that is private to a sequence matches no other sequence's pages, but still finds its own
    after a retraction.
    """
    start = digest(weights_id + salt.encode())
    return start if private_to is None else digest(start + private_to.encode())


def page_keys(parent: bytes, tokens: list[int], page_size: int) -> Iterator[bytes]:
    """Yields the keys of the pages that follow `parent` and contain `tokens`.

    The last page may be partial.
    """
    packed = array("I", tokens)
    for start in range(0, len(tokens), page_size):
        parent = digest(parent + packed[start : start + page_size].tobytes())
        yield parent
