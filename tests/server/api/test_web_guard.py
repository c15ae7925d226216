"""A web page that is not allowed can cause nothing, while our page, allowed origins, SDKs and proxies keep working."""

import asyncio
from ipaddress import ip_address

import httpx
import pytest
from playwright.sync_api import sync_playwright

from kvbaton.server.api.app import make_app
from kvbaton.server.options import ServerOptions
from kvbaton.server.router.process import Router
from tests.support.deploy import need

FLUSH = ("GET", "/flush_cache")
CHAT = ("POST", "/v1/chat/completions")
MODELS = ("GET", "/v1/models")
CHROME = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36"
FORM = {"Origin": "https://other.example", "Content-Type": "text/plain"}
REBOUND = {"Host": "other.example:30000"}
PROXIED = {"Host": "llm.example", "X-Forwarded-For": "192.0.2.1"}
ALLOWING = {"allowed_origins": ("https://other.example",)}


def status(route, headers, options):
    """Calls the whole app in this process. It has no worker, so a request for the model that gets in has a 503."""

    async def call():
        router = Router(ServerOptions(bootstrap="127.0.0.1:1", open_admin_routes=True, **options))
        transport = httpx.ASGITransport(make_app(router))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:30000") as client:
            return (await client.request(*route, headers=headers, content=b"{}")).status_code

    return asyncio.run(call())


REFUSED = {
    "an image": (FLUSH, {"Sec-Fetch-Site": "cross-site"}, {}),
    "an image, though every origin is allowed": (FLUSH, {"Sec-Fetch-Site": "cross-site"}, {"allowed_origins": ("*",)}),
    "an image beyond loopback": (FLUSH, {"Host": "192.0.2.1", "User-Agent": CHROME}, {"host": "0.0.0.0"}),
    "an image that makes a token": (("GET", "/health_generate"), {"Sec-Fetch-Site": "cross-site"}, {}),
    "a form": (CHAT, FORM | {"Sec-Fetch-Site": "cross-site"}, {}),
    "a form beyond loopback": (CHAT, FORM | {"Host": "192.0.2.1"}, {"host": "0.0.0.0"}),
    "a page on another port": (CHAT, {"Origin": "http://127.0.0.1:3000", "Sec-Fetch-Site": "same-site"}, {}),
    "a sandboxed frame": (CHAT, {"Origin": "null"}, ALLOWING),
    "an allowed page, on an admin route": (("POST", "/flush_cache"), FORM, ALLOWING),
    "a rebound GET": (MODELS, REBOUND, {}),
    "a rebound POST": (CHAT, REBOUND | {"Origin": "http://other.example:30000"}, {}),
    "a name that only begins like ours": (MODELS, {"Host": "localhost.other.example"}, {}),
    "a rebound POST that poses as a proxy's": (CHAT, PROXIED | {"Origin": "http://llm.example"}, {}),
    "a rebound flush that poses as a proxy's": (FLUSH, PROXIED, {}),
}
ADMITTED = {
    "an SDK": (CHAT, {}, {}),
    "Node's fetch": (CHAT, {"Host": "localhost:30000", "Sec-Fetch-Mode": "cors"}, {}),
    "IPv6": (CHAT, {"Host": "[::1]:30000"}, {}),
    "a container": (CHAT, {"Host": "host.docker.internal:30000"}, {}),
    "a trainer": (FLUSH, {}, {}),
    "a typed address": (FLUSH, {"Sec-Fetch-Site": "none", "User-Agent": CHROME}, {}),
    "a link to our page": (("GET", "/"), {"Sec-Fetch-Site": "cross-site"}, {}),
    "our page": (CHAT, {"Origin": "http://127.0.0.1:30000", "Sec-Fetch-Site": "same-origin"}, {}),
    "our page by name": (CHAT, {"Host": "gpu.example:1", "Origin": "http://gpu.example:1"}, {"host": "0.0.0.0"}),
    "our page behind TLS": (CHAT, PROXIED | {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}, {}),
    "our page behind a plain proxy": (CHAT, {"Origin": "http://llm.example", "X-Requested-With": "kvbaton"}, {}),
    "an SDK behind a proxy": (CHAT, PROXIED, {}),
    "a key, under any name": (CHAT, REBOUND | {"Authorization": "Bearer k"}, {"api_key": ("k",)}),
    "an allowed origin": (CHAT, FORM | {"Sec-Fetch-Site": "cross-site"}, ALLOWING),
    "an allowed origin's name": (MODELS, REBOUND, ALLOWING),
    "any origin": (CHAT, FORM | REBOUND, {"allowed_origins": ("*",)}),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_foreign_page_can_send_is_refused(name):
    assert status(*REFUSED[name]) == 403


@pytest.mark.parametrize("name", ADMITTED)
def test_everyone_else_gets_in(name):
    route, headers, options = ADMITTED[name]
    assert status(route, headers, options) == (503 if route in (CHAT, MODELS) else 200)


def test_a_name_for_loopback_that_was_given_as_host_is_ours(monkeypatch):
    monkeypatch.setattr("kvbaton.server.api.app.resolve", lambda _: ip_address("127.0.1.1"))
    options = {"host": "box.example"}
    assert (status(MODELS, {"Host": "box.example:30000"}, options), status(MODELS, REBOUND, options)) == (503, 403)


POST_AS_A_FORM = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "x", "max_tokens": 1}'})"""


def test_a_real_browser_runs_a_request_only_for_our_own_page(pair):
    """The browser resolves a.test to the test's own server, as it would a rebound name."""
    ours, other_site, rebound = (pair.url.replace("127.0.0.1", host) for host in ("127.0.0.1", "localhost", "a.test"))
    arguments = ["--host-resolver-rules=MAP a.test 127.0.0.1", "--no-proxy-server"]
    arguments += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=need("chromium"), args=arguments).new_page()

        def status_of_post(origin, server):
            page.goto(f"{origin}/health")
            with page.expect_response(f"{server}/v1/completions") as response:
                page.evaluate(POST_AS_A_FORM, f"{server}/v1/completions")
            return response.value.status

        assert status_of_post(ours, ours) == 200
        assert status_of_post(other_site, ours) == 403
        assert status_of_post(rebound, rebound) == 403
