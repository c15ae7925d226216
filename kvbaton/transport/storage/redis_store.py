"""Stores pages on Redis or Valkey, which may be one server or a cluster."""

from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, RedisClusterException
from redis.retry import Retry

from kvbaton.transport.base import Buffer, join_buffers

_CONNECT_TIMEOUT_S = 1.0
# A command may take this long, and also as long as its value would at this rate.
_COMMAND_TIMEOUT_S = 2.0
_MIN_BYTES_PER_S = 2e6
# Redis refuses a value over 512 MB, and serves nobody else while it takes one in. This size is a stored format.
PART_BYTES = 32 << 20


class RedisStore:
    """The server's `maxmemory` bounds the store.

    Keys expire `ttl_s` after their last use, so a full server recovers.

    A large object is kept in parts, of which the last is the first to be shorter than `PART_BYTES`.
    The first has the object's name, and the others add `:1`, `:2` and so on.
    """

    def __init__(self, url: str, key_prefix: str, page_bytes: int, ttl_s: int) -> None:
        self._url = url
        self._key_prefix = key_prefix
        self._ttl_s = ttl_s
        self._max_parts = page_bytes // PART_BYTES + 2
        self._settings: dict[str, Any] = {
            "socket_connect_timeout": _CONNECT_TIMEOUT_S,
            "socket_timeout": _COMMAND_TIMEOUT_S + page_bytes / _MIN_BYTES_PER_S,
            "retry": Retry(NoBackoff(), 1),
        }
        self._client: Any = redis.Redis.from_url(url, **self._settings)

    def get(self, key: bytes) -> Buffer | None:
        """Also reads an object of any size that was stored whole."""
        parts: list[Buffer] = []
        for index in range(self._max_parts):
            name = self._name(key, index)
            part = self._call("GET", name)
            if not isinstance(part, bytes):
                return None
            with suppress(OSError):  # the page is good even if this worker may only read
                self._call("EXPIRE", name, self._ttl_s)
            parts.append(part)
            if len(part) != PART_BYTES:
                break
        return join_buffers(parts) if len(parts) > 1 else parts[0]

    def put(self, key: bytes, value: Buffer) -> None:
        """Writes the first part last, so that a reader does not begin on an object that is half there."""
        for index in reversed(range(len(value) // PART_BYTES + 1)):
            part = memoryview(value)[index * PART_BYTES :][:PART_BYTES]
            self._call("SET", self._name(key, index), part, "EX", self._ttl_s)

    def _name(self, key: bytes, index: int) -> str:
        return self._key_prefix + key.hex() + (f":{index}" if index else "")

    def _call(self, *words: Buffer | str | int) -> object:
        """The server may be down when a worker starts.

        So a cluster is known by its first redirection.
        """
        try:
            try:
                return self._client.execute_command(*words)
            except MovedError:
                self._client = redis.RedisCluster.from_url(self._url, **self._settings)
                return self._client.execute_command(*words)
        except (redis.RedisError, RedisClusterException) as error:
            raise OSError(f"Redis: {error}") from None
