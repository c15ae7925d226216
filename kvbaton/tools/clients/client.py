"""A small client for OpenAI-compatible servers. Every failure is an OSError that says what the server said."""

import ipaddress
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

Json = dict[str, Any]


class StatusError(OSError):
    """Says that the server has turned a request down, with that HTTP status."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class RawReply(NamedTuple):
    status: int
    request_id: str
    content: bytes


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _proxy_for(url: str) -> str | None:
    """Returns the proxy that the environment names for this URL. No proxy can reach this machine's loopback."""
    parts = urlsplit(url)
    if _is_this_machine(parts.hostname or "") or proxy_bypass(parts.netloc):
        return None
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return _with_scheme(proxy) if proxy else None


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Splits only at line feeds. httpx's `iter_lines` also splits at U+2028, which may stand inside a JSON string."""
    pending = b""
    for piece in response.iter_bytes():
        *lines, pending = (pending + piece).split(b"\n")
        yield from lines


def _status_of(error: Any) -> int | None:
    """Returns the status that an error in a stream stands for. vLLM and llama.cpp give it as the error's code."""
    if not isinstance(error, dict):
        return None
    if error.get("type") == "rate_limit_error":
        return 429
    return error["code"] if isinstance(error.get("code"), int) else None


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = _with_scheme(url).rstrip("/").removesuffix("/v1")
        self._proxy = _proxy_for(self.url)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(600, connect=5),
            transport=httpx.HTTPTransport(proxy=self._proxy, limits=limits),
        )

    @contextmanager
    def _open(self, path: str, body: Json | None, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
        target = self.url + path + (" (through the environment's proxy)" if self._proxy else "")
        method = "GET" if body is None else "POST"
        try:
            with self._http.stream(method, self.url + path, json=body, headers=headers) as response:
                if response.status_code != 200:
                    said = response.read()[:300].decode(errors="replace")
                    raise StatusError(f"{target} answered {response.status_code}: {said}", response.status_code)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
            raise OSError(f"no usable answer from {target}: {error}") from None

    def call(self, path: str, body: Json | None = None, headers: dict[str, str] | None = None) -> Json:
        with self._open(path, body, headers) as response:
            return dict(json.loads(response.read()))

    def post(self, path: str, content: bytes) -> RawReply:
        """Returns the reply whatever its status, and waits for as long as it takes."""
        try:
            response = self._http.post(
                self.url + path,
                content=content,
                headers={"Content-Type": "application/json"},
                timeout=httpx.Timeout(None, connect=5),
            )
        except httpx.HTTPError as error:
            raise OSError(f"no usable answer from {self.url}{path}: {error}") from None
        return RawReply(response.status_code, response.headers.get("x-request-id", ""), response.content)

    def events(self, path: str, body: Json) -> Iterator[Json]:
        """Sends a streamed request, and yields its server-sent events."""
        with self._open(path, body | {"stream": True}) as response:
            for line in _lines(response):
                data = line.removeprefix(b"data:")
                if not line.startswith(b"data:") or data.strip() == b"[DONE]":
                    continue
                event = json.loads(data)
                if "error" in event:
                    raise StatusError(f"{self.url}{path} failed: {event['error']}", _status_of(event["error"]))
                yield event

    @cached_property
    def model(self) -> Json:
        return dict(self.call("/v1/models")["data"][0])
