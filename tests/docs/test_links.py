"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import re
from itertools import pairwise
from urllib.parse import urlsplit

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    for block in parse(page):
        for token in block.children or ():
            if token.type in ("link_open", "image"):
                yield urlsplit(token.attrs.get("href") or token.attrs["src"])


def anchors(page):
    """Names the headings as GitHub does: in lower case, without punctuation, and with hyphens for spaces."""
    tokens = parse(page)
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            yield re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")


def target(page, link):
    return (page.parent / link.path).resolve() if link.path else page


def broken_links(page):
    for link in links(page):
        if link.scheme:
            continue
        path = target(page, link)
        if not path.exists() or (link.fragment and link.fragment not in anchors(path)):
            yield link.geturl()


def test_every_link_resolves():
    assert [f"{page.relative_to(ROOT)}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `--flag`, set\n[a](#the---flag-set) [b](#other) [c](page.md) ![d](gone.png)\n")
    assert list(broken_links(page)) == ["#other", "gone.png"]


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        page = waiting.pop()
        if page in PAGES and page not in reached:
            reached.add(page)
            waiting += [target(page, link) for link in links(page) if not link.scheme]
    assert set(PAGES) - reached == set()
