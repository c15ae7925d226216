"""Keeps the web pages that a user visits from using the server through the user's browser.

CORS only hides a reply from a page. The request itself runs, if it is a GET or a form's POST. And
a page whose own name is made to resolve to 127.0.0.1 (DNS rebinding) is not even cross-origin.
So such requests are refused here, by the headers that browsers add and pages cannot forge. SDKs
send neither `Origin` nor `Sec-Fetch-Site`.
"""

import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.server.api.http.errors import ApiError

_HARMLESS_PATHS = re.compile(r"/(health|page/.*)?")  # so that another site's link opens our page
# No public name server answers for these: an IP address, a name without dots, or a name that is
# reserved for local use.
_LOCAL_HOST = re.compile(r"[\d.]+|\[.*\]|[^.]*|.*\.(localhost|internal)")
_PROXY_HEADERS = (
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
)


def normalize_origin(origin: str) -> str:
    """Spells an origin as browsers do: in lower case, without a slash or the default port."""
    origin = origin.lower().removesuffix("/")
    default_port = ":443" if origin.startswith("https:") else ":80"
    return origin.removesuffix(default_port)


def _host_of(address: str) -> str:
    """Returns `example.com` for `https://example.com:8443`, and for `Example.com:8443`."""
    _, _, host_and_port = address.rpartition("://")
    return re.sub(r":\d*$", "", host_and_port).lower()


def _is_from_a_page(method: str, headers: Headers) -> bool:
    if "origin" in headers:
        return True
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] != "none"  # "none" means that the user typed the address
    # Over plain HTTP beyond loopback, a browser sends neither header when it loads an image. Only
    # the browser's name gives that request away.
    return method == "GET" and headers.get("user-agent", "").startswith("Mozilla/")


def _is_cross_origin(headers: Headers) -> bool:
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    # A proxy may have rewritten `Host`, so our page names itself in a header. A page of another
    # origin cannot add that header without a CORS preflight.
    if "origin" not in headers or headers.get("x-requested-with") == "kvbaton":
        return False
    _, _, origin_host = headers["origin"].partition("://")
    return origin_host != headers.get("host")


def _is_from_a_proxy(headers: Headers) -> bool:
    # A rebinding page can add a proxy's headers too. But such a page was loaded over plain HTTP,
    # which is all that we speak, and the `Origin` of its POST says so.
    has_secure_origin = headers.get("origin", "https:").startswith("https:")
    return has_secure_origin and any(name in headers for name in _PROXY_HEADERS)


class WebGuardMiddleware:
    """Answers a foreign page's request with a 403.

    `checks_host` guards against DNS rebinding. It is for a server that trusts whoever can reach it,
    as one on loopback without a key does.
    """

    def __init__(
        self,
        app: ASGIApp,
        allowed_origins: Sequence[str],
        own_host: str,
        checks_host: bool,
        open_admin_paths: Sequence[re.Pattern[str]],
    ) -> None:
        self._app = app
        self._allowed_origins = set(allowed_origins)
        self._allowed_hosts = {own_host.lower(), *map(_host_of, allowed_origins)}
        self._checks_host = checks_host
        self._open_admin_paths = open_admin_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._reason_to_refuse(scope["method"], scope["path"], Headers(scope=scope))
        if reason:
            refusal = ApiError(403, reason, code="origin_not_allowed").response(scope)
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _reason_to_refuse(self, method: str, path: str, headers: Headers) -> str | None:
        if _HARMLESS_PATHS.fullmatch(path):
            return None
        is_admin = any(pattern.fullmatch(path) for pattern in self._open_admin_paths)
        if is_admin and _is_from_a_page(method, headers):
            return "a web page may call the admin routes only with --admin-api-key"
        if "*" in self._allowed_origins and not is_admin:
            return None
        if _is_cross_origin(headers) and headers.get("origin") not in self._allowed_origins:
            return "a web page of another origin may call this server only if --allowed-origins names that origin"
        if not self._checks_host or self._is_our_host(headers.get("host", "")):
            return None
        # A GET has no `Origin` to give a rebinding page away. So a GET that changes something is
        # not believed when it claims to come from a proxy.
        is_admin_get = is_admin and method == "GET"
        if _is_from_a_proxy(headers) and not is_admin_get:
            return None
        return "the Host header is not a name of this server; add it to --allowed-origins, or set --api-key"

    def _is_our_host(self, header: str) -> bool:
        host = _host_of(header)
        return bool(_LOCAL_HOST.fullmatch(host)) or host in self._allowed_hosts
