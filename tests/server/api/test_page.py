"""The page at /, in a real browser, against real processes."""

import re
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import tiny
from tests.support.deploy import Api, Cluster, free_port, need, until

CHAT = "/v1/chat/completions"
PHONE = {"width": 360, "height": 640}
expect.set_options(timeout=30_000)

# The lowest contrast of any visible text with what is behind it, by WCAG's formula.
LOWEST_CONTRAST = """() => {
  const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => value / 255)
    .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const texts = [...document.body.querySelectorAll("*")].filter(node => node.textContent && node.checkVisibility());
  const ratios = texts.map(node => luminance(getComputedStyle(node).color) / luminance(behind(node)));
  return Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)));
}"""
CROSS_ORIGIN_POST = """([url, key]) => fetch(url, {
  method: "POST",
  headers: {"content-type": "application/json", "x-api-key": key, "x-request-id": "mine"},
  body: JSON.stringify({messages: [{role: "user", content: "Hi"}], max_tokens: 1}),
}).then(response => [response.status, response.headers.get("x-request-id")], () => "blocked")"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=need("chromium"), args=quiet)


@pytest.fixture
def page(browser):
    opened, errors = browser.new_page(), []
    opened.on("pageerror", errors.append)
    yield opened
    opened.close()
    assert errors == []


def ask(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")
    return page.locator(".turn").last


def answer_of(cluster, messages, **more):
    request = {"messages": messages, "temperature": 0, "return_draft_marks": True} | more
    return cluster.complete(request, CHAT)["choices"][0]


def user(text):
    return {"role": "user", "content": text}


def card(page, worker_id):
    return page.locator("#workers li", has_text=worker_id)


def test_a_conversation_behind_an_api_key_keeps_its_history_and_its_text_as_text(deploy, page, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "wait_for", lambda self, *workers: until(self.healthy))
    # Only the last message is rendered, so that an answer that fills the context leaves room for the next.
    template = "{{ messages | length }}{{ messages[-1].content }}{% if enable_thinking %}<think>{% endif %}"
    monkeypatch.setattr(tiny, "TEMPLATE", template)
    markup, model = "<img src=#>", tiny.write_checkpoint(tmp_path, "deepseek")
    cluster = deploy(
        model_path=model, served_model_name=markup, context_length=100, router={"api_key": "clé", "min_workers": 2}
    )
    cluster.http.headers = {"Authorization": "Bearer clé".encode()}
    page.goto(cluster.url)
    expect(page.locator("#status")).to_have_text("Needs a valid API key")
    ask(page, markup)
    expect(page.locator("#error")).to_contain_text("API key is missing or wrong")
    page.fill("#key", "clé")
    expect(page.locator("#model")).to_have_text(markup)
    expect(page.locator("#error")).to_be_hidden()
    expect(page.locator("#workers li")).to_have_count(2)

    page.click("#send")  # the refused message is back in its box
    first, expected = page.locator(".turn").first, answer_of(cluster, [user(markup)])
    expect(first.locator(".stats")).to_contain_text(re.compile("handed off by prefill-.* drafts accepted"))
    assert first.locator(".answer").text_content() == expected["message"]["content"]
    assert 0 < first.locator("mark").count() <= sum(expected["draft_marks"])
    assert expected["finish_reason"] == "length"
    expect(first).to_contain_text("Cut off: the context is full")

    page.check("#think")
    with page.expect_request(f"**{CHAT}") as sent:
        second = ask(page, "And then?")
    history = [user(markup), {"role": "assistant", "content": expected["message"]["content"]}, user("And then?")]
    assert sent.value.post_data_json["messages"] == history
    expect(page.locator(".stats")).to_have_count(2)
    expect(second.locator(".reasoning")).to_be_visible()
    thought = answer_of(cluster, history, chat_template_kwargs={"enable_thinking": True})["message"]["reasoning"]
    assert second.locator(".reasoning").text_content() == thought

    ask(page, "x" * 200)
    expect(page.locator("#error")).to_contain_text("maximum context length")
    assert (page.locator(".turn").count(), page.locator("img").count()) == (2, 0)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    page.click("#clear")
    expect(page.locator("#error")).to_be_hidden()
    with page.expect_request(f"**{CHAT}") as sent:
        ask(page, "Anew")
    assert (sent.value.post_data_json["messages"], page.locator(".turn").count()) == ([user("Anew")], 1)


def test_a_death_a_migration_and_local_prefill_show_as_they_happen(deploy, page):
    cluster = deploy(context_length=300)
    expected = answer_of(cluster, [user("Hi")])["message"]["content"]
    (prefill,), (decode,) = cluster.workers("prefill"), cluster.workers("decode")
    page.goto(cluster.url)
    expect(page.locator("#status")).to_have_text("Ready")
    cluster.prefill.kill()
    expect(card(page, prefill["id"])).to_contain_text("died")
    cluster.decode.set(step_delay=0.2)
    turn, events = ask(page, "Hi"), page.locator("#events")
    expect(turn.locator(".answer")).not_to_be_empty()
    expect(events).to_contain_text(re.compile(rf"{decode['id']} prefilled \d+ tokens? itself"))

    cluster.decode.kill()
    expect(events).to_contain_text(f"{decode['id']} died")
    expect(events).to_contain_text("1 request had to move")
    expect(page.locator("#status")).to_have_text("No decode worker is ready")
    expect(turn.locator(".progress")).to_contain_text("Waiting for another")
    cluster.decode.set(hold_steps=True)
    cluster.decode.start()
    cluster.wait_for(cluster.decode)
    (successor,) = cluster.workers("decode")
    expect(turn).to_contain_text(f"Moved to {successor['id']}")  # before it has made a token
    cluster.decode.set()
    expect(turn.locator(".stats")).to_contain_text("prefilled by the decode worker itself")
    assert turn.locator(".answer").text_content() == expected
    assert turn.get_by_text("Moved to").count() == 1

    cluster.decode.signal(signal.SIGSTOP)
    expect(events).to_contain_text(re.compile(f"{successor['id']} has gone"))
    assert "ready" not in page.locator("#workers").text_content()


def test_stopping_a_phones_layout_and_a_server_that_freezes_dies_and_starts(deploy, page):
    cluster = deploy(prefill=(), served_model_name="first")
    cluster.decode.set(step_delay=0.2)
    page.set_viewport_size(PHONE)
    page.goto(cluster.url)
    status, workers = page.locator("#status"), page.locator("#workers")
    page.fill("#prompt", "A long question\n" * 40)
    page.dblclick("#send")
    turn = page.locator(".turn")
    expect(turn.locator(".answer")).not_to_be_empty()
    expect(workers).to_contain_text("1 request")
    for part in (status, workers, page.locator("#send"), turn.locator(".answer")):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert page.evaluate(
        "[...document.querySelectorAll('html, #workers *')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    assert page.input_value("#prompt") == ""
    page.click("#stop")
    expect(turn).to_contain_text("Stopped.")
    cluster.wait_clean()

    turn = ask(page, "Again")
    expect(turn.locator(".answer")).not_to_be_empty()
    cluster.router.signal(signal.SIGSTOP)
    expect(status).to_have_text("The server is not answering")
    expect(turn.locator(".progress")).to_contain_text("not answering")
    expect(workers).to_have_text(re.compile(r"^decode-\w+unknown$"))
    for process in (cluster.router, cluster.decode):
        process.kill()
    expect(status).to_have_text("The server is down")
    expect(turn).to_contain_text("Cut off: the connection to the server failed")
    ask(page, "Anyone?")
    expect(page.locator("#error")).to_contain_text("Not answered")

    cluster.router.start()
    expect(status).to_have_text("Starting: waiting for workers")
    expect(page.locator("#model")).to_be_empty()
    cluster.add("decode", served_model_name="second")
    expect(status).to_have_text("Ready")
    expect(page.locator("#model")).to_have_text("second")
    expect(page.locator("#error")).to_be_hidden()
    assert page.input_value("#prompt") == "Anyone?"


def test_a_page_of_another_origin_gets_replies_only_if_it_is_allowed(deploy, page):
    closed, port = deploy(prefill=()), free_port()
    typed = closed.url.upper() + "/"  # as copied from an address bar, or worse
    closed.start("router", {"port": port, "bootstrap": closed.address, "api_key": "k", "allowed_origins": typed})
    opened = Api(f"http://127.0.0.1:{port}")
    until(opened.healthy)

    def post(origin, server, key):
        page.goto(f"{origin}/health")
        return page.evaluate(CROSS_ORIGIN_POST, [f"{server.url}/v1/messages", key])

    assert post(closed.url, opened, "k") == [200, "mine"]
    assert post(closed.url, opened, "wrong") == [401, "mine"]
    assert post(closed.url.replace("127.0.0.1", "localhost"), opened, "k") == "blocked"
    assert post(opened.url, closed, "k") == "blocked"
