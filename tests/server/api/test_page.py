"""The page at /, in a real browser, against real processes."""

import re
import signal

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright

from tests.server.api.routers import another_router
from tests.support import tiny
from tests.support.deploy import Cluster, Forced, body, need, until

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

# A tree of tags and texts for our rendering of some Markdown, and one for another renderer's HTML.
BOTH_TREES = """async ([source, html]) => {
  const {MarkdownView} = await import("./page/markdown.js");
  const {MarkedText} = await import("./page/marked-text.js");
  const view = new MarkdownView("");
  const text = new MarkedText();
  for (const character of source) {  // as it would stream, with every second character a draft
    text.append(character, text.text.length % 2);
    view.show(text);
  }
  const tree = node => {
    if (node.nodeType === Node.TEXT_NODE) return node.data;
    const inside = [...node.childNodes].map(tree).join("");
    if (node.matches("figcaption")) return "";
    if (node.matches("div, body, mark, figure, li > p")) return inside;  // these differ only in how they look
    const tag = node.localName.replace(/^h\\d/, "h") + (node.start ?? "");
    return `«${tag}»${inside}«/»`;
  };
  const theirs = new DOMParser().parseFromString(html, "text/html").body;
  return [view.node, theirs].map(node => tree(node).replace(/\\n+(?=«|$)|(?<=»)\\n+/g, ""));
}"""
MARKDOWN = [
    "Plain, *slanted*, **bold**, ***both***, _this_ and __that__.\nA second line.\n\nAnother paragraph.",
    "**bold with *slanted* inside**, *slanted with **bold** inside*, **`code`**: and **Note:** this",
    "2 * 3 * 4, snake_case_name, a lone * star, **never closed, \\*escaped\\* and *one _two* three_",
    "Call `f(*args, **kwargs)`, `` a`b `` or `<b>`, but not `this",
    "Before\n```python\ndef f(x):\n\n    return x * 2 * 3  # <b>\n```\nAfter",
    "````\n```\ninner\n```\n````\n\n~~~\n- no list\n~~~\n\n```js\nstill streaming",
    "Steps:\n- one\n- two\n  - nested\n  - *again*\n- three\n\nDone",
    "3. third\n\n4. fourth:\n   ```sh\n   ls\n     -l\n   ```\n5. fifth\n\n* another list",
    "# Title\n### Smaller *one*\n#hashtag\n\n---\n\n> quoted\n> - item\n\n* * *",
    "| a | b |\n|---|---|\n| `1` | **2** |\n| x \\| y | 🙂 |\n\nAfter",
    "<img src=x onerror=alert(1)> <script>alert(2)</script>\n\n- <a href=x>link</a>",
]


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


def copied_by(page, button):
    page.context.grant_permissions(["clipboard-read"])
    button.click()
    return page.evaluate("navigator.clipboard.readText()")


def copied_answer(page, turn):
    return copied_by(page, turn.get_by_role("button", name="Copy answer"))


def numbers(pattern, text):
    found = re.search(pattern, text)
    assert found, text
    return [int(number) for number in found.groups()]


def user(text):
    return {"role": "user", "content": text}


def card(page, worker_id):
    return page.locator("#workers li", has=page.locator(".name", has_text=worker_id))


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
    page.fill("#key", "clef")
    expect(page.locator("#status")).to_have_text("That API key is wrong")
    page.fill("#key", "clé")
    page.fill("#temperature", "0")
    expect(page.locator("#model")).to_have_text(markup)
    expect(page.locator("#error")).to_be_hidden()
    expect(page.locator("#workers li")).to_have_count(2)

    page.click("#send")  # the refused message is back in its box
    first, expected = page.locator(".turn").first, answer_of(cluster, [user(markup)])
    expect(first.locator(".stats")).to_contain_text(re.compile("Handed off: .* from prefill-.* drafts accepted"))
    assert copied_answer(page, first) == expected["message"]["content"]
    assert 0 < first.locator("mark").count() <= sum(expected["draft_marks"])
    assert expected["finish_reason"] == "length"
    expect(first).to_contain_text("Cut off: the context is full. Press New chat")

    page.check("#think")
    page.fill("#prompt", "Half a thought")
    shown = first.inner_html()
    page.reload()  # the conversation and every field are kept
    expect(page.locator("#status")).to_have_text("Ready")
    assert page.input_value("#prompt") == "Half a thought"
    assert first.inner_html() == shown.replace("Copied", "Copy answer")
    with page.expect_request(f"**{CHAT}") as sent:
        second = ask(page, "And then?")
    history = [user(markup), {"role": "assistant", "content": expected["message"]["content"]}, user("And then?")]
    assert sent.value.post_data_json["messages"] == history
    expect(page.locator(".stats")).to_have_count(2)
    expect(second.locator(".reasoning")).to_be_visible()
    thought = answer_of(cluster, history, chat_template_kwargs={"enable_thinking": True})["message"]["reasoning"]

    with page.expect_request(f"**{CHAT}") as sent:
        ask(page, "x" * 200)
    assert sent.value.post_data_json["messages"][3]["reasoning_content"] == thought
    expect(page.locator("#error")).to_contain_text(re.compile("maximum context length.* Press New chat"))
    assert (page.locator(".turn").count(), page.locator("img").count()) == (2, 0)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    page.click("#clear")
    expect(page.locator("#error")).to_be_hidden()
    with page.expect_request(f"**{CHAT}") as sent:
        ask(page, "Anew")
    assert (sent.value.post_data_json["messages"], page.locator(".turn").count()) == ([user("Anew")], 1)


def test_a_dead_link_a_death_a_migration_and_local_prefill_show_as_they_happen(deploy, page):
    cluster = deploy(context_length=300)
    expected = answer_of(cluster, [user("Hi")])["message"]["content"]
    (prefill,), (decode,) = cluster.workers("prefill"), cluster.workers("decode")
    page.goto(cluster.url)
    expect(page.locator("#status")).to_have_text("Ready")
    cluster.prefill.set(flip_write=1)
    cluster.complete(body(30))
    expect(card(page, decode["id"])).to_contain_text(f"Dead link from {prefill['id']}")
    expect(page.locator("#events")).to_contain_text(f"The link from {prefill['id']} to {decode['id']} is dead")

    page.fill("#temperature", "0")
    cluster.prefill.kill()
    expect(card(page, prefill["id"])).to_contain_text("died")
    events = page.locator("#events")
    local_prefills = events.get_by_text(re.compile(rf"{decode['id']} prefilled \d+ tokens? itself"))
    expect(local_prefills).to_have_count(1)  # of the prompt that the dead link lost
    cluster.decode.set(step_delay=0.2)
    turn = ask(page, "Hi")
    expect(turn.locator(".answer")).not_to_be_empty()
    expect(local_prefills).to_have_count(2)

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
    assert copied_answer(page, turn) == expected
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
    page.fill("#temperature", "0")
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
    page.press("#stop", "Enter")
    expect(turn).to_contain_text("Stopped.")
    expect(page.locator("#prompt")).to_be_focused()
    cluster.wait_clean()

    expect(ask(page, "Once more").locator(".answer")).not_to_be_empty()
    page.reload()
    expect(turn.last).to_contain_text("Cut off: the page was reloaded")
    expect(turn.last.locator(".answer")).not_to_be_empty()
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


def test_the_figures_add_up_after_a_workers_death_and_an_answer_outlasts_a_shutdown(page, tmp_path):
    question, answer = "Count for me, " * 5, " ".join(map(str, range(40)))
    with Forced(tmp_path, context_length=512, decode=[{}, {}]) as cluster:
        cluster.script.add(question, answer)
        ids = {worker["pid"]: worker["id"] for worker in cluster.workers()}
        page.goto(cluster.url)
        for worker in cluster.decodes:
            worker.set(step_delay=0.3)
        turn = ask(page, question)
        expect(turn.locator(".answer")).not_to_be_empty()
        victim = cluster.busy("decode")
        (survivor,) = set(cluster.decodes) - {victim}
        survivor.set()
        victim.kill()
        figures = turn.locator(".stats").text_content()
        shares = rf"(\d+) new tokens: (\d+) from {ids[victim.pid]}, (\d+) from {ids[survivor.pid]}"
        total, before, after = numbers(shares, figures)
        assert total == before + after == len(answer) + 1 and before and after
        prompt, cached, computed = numbers(r"(\d+) prompt tokens: (\d+) cached, (\d+) computed", figures)
        assert (cached, computed) == (0, prompt)
        hand_offs = rf"(\d+) tokens to {ids[victim.pid]}, then (\d+) tokens to {ids[survivor.pid]}"
        assert numbers(hand_offs, figures) == [prompt - 1, prompt - 1 + before]

        survivor.kill()  # its replacement has nothing cached, and the prefill worker has the prompt
        survivor.start()
        cluster.wait_for(survivor)
        page.click("#clear")
        figures = ask(page, question).locator(".stats").text_content()
        cached, computed = numbers(r"(\d+) cached, (\d+) computed", figures)
        assert cached + computed == prompt and cached

        survivor.set(step_delay=1)
        page.click("#clear")
        turn = ask(page, question)
        expect(turn.locator(".answer")).not_to_be_empty()
        cluster.router.signal(signal.SIGTERM)
        expect(page.locator("#status")).to_have_text("Shutting down")
        assert "is down" not in page.locator("#events").text_content()
        survivor.set()
        expect(turn.locator(".answer")).to_have_text(answer)
        expect(page.locator("#status")).to_have_text("The server is down")


def test_reasoning_has_a_box_that_folds_and_stays_in_the_history(forced, page):
    forced.script.add("Two and three?", "Let me *add* them.</think>Five")
    page.goto(forced.url)
    page.check("#think")
    with page.expect_request(f"**{CHAT}") as sent:
        turn = ask(page, "Two and three?")
    assert "temperature" not in sent.value.post_data_json  # so the checkpoint's applies
    expect(turn.locator(".answer")).to_have_text("Five")
    expect(turn.locator(".reasoning")).to_have_text("Let me add them.")
    turn.get_by_text("Reasoning").click()
    expect(turn.locator(".reasoning")).to_be_hidden()
    expect(turn.locator(".stats")).to_be_visible()

    forced.script.add("And one more?", "Six")
    page.uncheck("#think")
    expect(ask(page, "And one more?").locator(".answer")).to_have_text("Six")
    expect(turn.get_by_text("Reasoning")).to_be_hidden()
    assert "<think>Let me *add* them.</think>Five" in forced.script.prompts()[-1]


def test_code_is_shown_as_code_and_can_be_copied_and_html_stays_text(forced, page):
    code = 'if a < b:\n    print("<b>", *args)'
    answer = f"Use **this** <img src=#>:\n\n```python\n{code}\n```\n\n1. Save it\n2. Run it"
    forced.script.add("Some code", answer)
    page.goto(forced.url)
    turn = ask(page, "Some code")
    expect(turn.locator(".stats")).to_be_visible()
    assert turn.locator("pre").text_content() == code
    expect(turn.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    expect(turn.locator(".answer p").first).to_have_text("Use this <img src=#>:")
    expect(turn.locator("ol li")).to_have_text(["Save it", "Run it"])
    assert turn.locator("pre mark").count() > 0  # drafts stay marked
    assert copied_by(page, turn.get_by_role("button", name="Copy code")) == code
    assert copied_answer(page, turn) == answer
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_markdown_has_the_structure_that_markdown_it_gives_it(forced, page):
    page.goto(forced.url)
    reference = MarkdownIt("commonmark", {"html": False}).enable("table")
    for source in MARKDOWN:
        ours, theirs = page.evaluate(BOTH_TREES, [source, reference.render(source)])
        assert ours == theirs, source


@pytest.mark.parametrize(("width", "height"), [(667, 375), (568, 320), (320, 568)])
def test_a_small_screen_has_room_for_the_conversation_and_keeps_the_focus(forced, page, width, height):
    forced.script.add("Wide", f"```\n{'wide ' * 30}\n```")
    page.set_viewport_size({"width": width, "height": height})
    page.goto(forced.url)
    for _ in range(2):  # each outage makes two events
        expect(page.locator("#status")).to_have_text("Ready")
        page.context.set_offline(True)
        expect(page.locator("#status")).to_have_text("The server is down")
        page.context.set_offline(False)
    expect(page.locator("#status")).to_have_text("Ready")
    page.fill("#prompt", "Wide")
    page.press("#send", "Enter")
    expect(page.locator(".stats")).to_be_visible()
    expect(page.locator("#prompt")).to_be_focused()

    assert page.locator("#scroller").bounding_box()["height"] > height / 3
    for part in ("#status", "#prompt", "#think", "#temperature", ".legend", "#clear", "#send"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".legend")).to_be_visible()
    for part in ("html", "main", "aside", "#scroller"):
        assert page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth"), part
    page.get_by_role("heading", name="Workers").click()
    expect(page.locator("#workers")).to_be_hidden()


def test_a_page_of_another_origin_gets_replies_only_if_it_is_allowed(pair, page):
    def post(origin, server, key):
        page.goto(f"{origin}/health")
        return page.evaluate(CROSS_ORIGIN_POST, [f"{server.url}/v1/messages", key])

    typed = pair.url.upper() + "/"  # as copied from an address bar, or worse
    with another_router(pair, api_key="k", allowed_origins=typed) as opened:
        assert post(pair.url, opened, "k") == [200, "mine"]
        assert post(pair.url, opened, "wrong") == [401, "mine"]
        assert post(pair.url.replace("127.0.0.1", "localhost"), opened, "k") == "blocked"
        assert post(opened.url, pair, "k") == "blocked"
