"""A small client for OpenAI-compatible servers. Every failure is an OSError that says what the server said."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import httpx

Json = dict[str, Any]


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(600, connect=5),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    @contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream("GET" if body is None else "POST", self.url + path, json=body) as response:
                if response.status_code != 200:
                    said = response.read()[:300].decode(errors="replace")
                    raise OSError(f"{self.url}{path} answered {response.status_code}: {said}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
            raise OSError(f"no usable answer from {self.url}{path}: {error}") from None

    def call(self, path: str, body: Json | None = None) -> Json:
        with self._open(path, body) as response:
            return dict(json.loads(response.read()))

    def events(self, path: str, body: Json) -> Iterator[Json]:
        with self._open(path, body | {"stream": True}) as response:
            pending = b""
            for piece in response.iter_bytes():  # not iter_lines, which also splits at U+2028 inside a string
                *lines, pending = (pending + piece).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        event = json.loads(line[5:])
                        if "error" in event:
                            raise OSError(f"{self.url}{path} failed: {event['error']}")
                        yield event

    @cached_property
    def model(self) -> Json:
        return dict(self.call("/v1/models")["data"][0])
