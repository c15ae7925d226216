"""Combines a client's `cache_salt` with whatever else must keep its pages apart from other requests'."""

import hashlib
import json

MAX_SALT_CHARS = 1024  # of a salt that a client sends


def narrow_salt(salt: str, name: str, value: str) -> str:
    """Returns a salt that two requests share only if their `salt`, `name` and `value` are all equal.

    The result is longer than a client's own salt may be, so no client can send it. It does not
    reveal `value`, which may be a secret. Page keys are made from it, so this is a stored format.
    """
    digest = hashlib.sha256(json.dumps([salt, name, value]).encode()).hexdigest()
    return digest.ljust(MAX_SALT_CHARS + 1, ".")
