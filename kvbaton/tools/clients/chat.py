"""`kvbaton chat`: a conversation in the terminal."""

import re
import sys
import time
from contextlib import suppress

from kvbaton.tools.clients.client import Client, Json

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


def _show(text: str, faint: bool = False, end: str = "") -> None:
    text = _CONTROLS.sub("\ufffd", text)
    print(f"\x1b[2m{text}\x1b[0m" if faint and sys.stdout.isatty() else text, end=end, flush=True)


def _answer(client: Client, body: Json) -> str:
    began, pieces, first = time.monotonic(), [], 0.0
    with suppress(KeyboardInterrupt):  # it stops the answer, not the chat
        for event in client.events("/v1/chat/completions", body | {"stream_options": {"include_usage": True}}):
            first = first or time.monotonic()
            for choice in event["choices"]:
                pieces.append(choice["delta"].get("content") or "")
                _show(choice["delta"].get("reasoning_content") or "", faint=True)
                _show(pieces[-1])
            if (usage := event.get("usage")) and (stats := event.get("stats")):
                rate = (usage["completion_tokens"] - 1) / max(time.monotonic() - first, 1e-3)
                drafts = f"{stats['accepted_tokens']} of {stats['drafted_tokens']} drafts accepted"
                _show(f"\n[first token {first - began:.2f} s, {rate:.0f} tokens/s, {drafts}]", faint=True)
    print("\n")
    return "".join(pieces)


def chat(client: Client, system: str | None, temperature: float, max_tokens: int) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing)

    opening = [{"role": "system", "content": system}] if system else []
    body, messages = {"model": client.model["id"], "temperature": temperature, "max_tokens": max_tokens}, opening
    _show(f"{body['model']}. /new starts again, Ctrl-C stops an answer, Ctrl-D leaves.", faint=True, end="\n")
    while True:
        try:
            line = input("> ").strip()
        except EOFError:
            return print()
        if line == "/new":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(client, body | {"messages": asked})}]
            except OSError as error:
                _show(str(error), end="\n")
