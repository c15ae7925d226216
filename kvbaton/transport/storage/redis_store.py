"""Stores pages on Redis or Valkey, which may be one server or a cluster."""

from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, RedisClusterException
from redis.retry import Retry

_CONNECT_TIMEOUT_S = 1.0
# A command may take this long, and also as long as its page would at this rate.
_COMMAND_TIMEOUT_S = 2.0
_MIN_BYTES_PER_S = 2e6


class RedisStore:
    """The server's `maxmemory` bounds the store.

    Keys expire `ttl_s` after their last use, so a full server recovers.
    """

    def __init__(self, url: str, key_prefix: str, page_bytes: int, ttl_s: int) -> None:
        self._url = url
        self._key_prefix = key_prefix
        self._ttl_s = ttl_s
        self._settings: dict[str, Any] = {
            "socket_connect_timeout": _CONNECT_TIMEOUT_S,
            "socket_timeout": _COMMAND_TIMEOUT_S + page_bytes / _MIN_BYTES_PER_S,
            "retry": Retry(NoBackoff(), 1),
        }
        self._client: Any = redis.Redis.from_url(url, **self._settings)

    def get(self, key: bytes) -> bytes | None:
        value = self._call("GET", key)
        if not isinstance(value, bytes):
            return None
        with suppress(OSError):  # the page is good even if this worker may only read
            self._call("EXPIRE", key, self._ttl_s)
        return value

    def put(self, key: bytes, value: bytes) -> None:
        self._call("SET", key, value, "EX", self._ttl_s)

    def _call(self, command: str, key: bytes, *arguments: bytes | str | int) -> object:
        """The server may be down when a worker starts.

        So a cluster is known by its first redirection.
        """
        words = (command, self._key_prefix + key.hex(), *arguments)
        try:
            try:
                return self._client.execute_command(*words)
            except MovedError:
                self._client = redis.RedisCluster.from_url(self._url, **self._settings)
                return self._client.execute_command(*words)
        except (redis.RedisError, RedisClusterException) as error:
            raise OSError(f"Redis: {error}") from None
