"""`kvbaton chat` holds a conversation in the terminal."""

import re
import select
import sys
import time
from contextlib import suppress

from kvbaton.tools.clients.client import Client, Json

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal
_PASTE_GAP_S = 0.05  # nobody types the next line this soon after Enter


def _show(text: str, faint: bool = False, end: str = "") -> None:
    text = _CONTROLS.sub("\ufffd", text)
    print(f"\x1b[2m{text}\x1b[0m" if faint and sys.stdout.isatty() else text, end=end, flush=True)


def _read_message() -> str:
    """Reads one turn: a line, or all the lines of a paste. From a pipe, each line is a turn.

    GNU readline returns a bracketed paste whole. With libedit, or a terminal that does not bracket its pastes, the
    rest of the paste is already waiting when its first line ends.
    """
    lines = [input("> ")]
    while sys.stdin.isatty() and select.select([sys.stdin], [], [], _PASTE_GAP_S)[0]:
        lines.append(input())
    return "\n".join(lines).strip()


def _why_cut(finish_reason: str | None, num_tokens: int, max_tokens: int) -> str | None:
    if finish_reason == "abort":
        return "the server aborted it"
    if finish_reason != "length":
        return None
    if num_tokens < max_tokens:
        return "the context is full; /new starts again"
    return f"it reached --max-tokens {max_tokens}"


def _answer(client: Client, body: Json) -> str:
    """Shows an answer as it streams, and returns its content."""
    began = time.monotonic()
    first_token_at = 0.0
    pieces = []
    finish_reason = None
    with suppress(KeyboardInterrupt):  # Ctrl-C stops the answer, not the chat
        for event in client.events("/v1/chat/completions", body | {"stream_options": {"include_usage": True}}):
            first_token_at = first_token_at or time.monotonic()
            for choice in event["choices"]:
                pieces.append(choice["delta"].get("content") or "")
                _show(choice["delta"].get("reasoning_content") or "", faint=True)
                _show(pieces[-1])
                finish_reason = choice.get("finish_reason") or finish_reason
            usage = event.get("usage")
            if not usage:
                continue
            if reason := _why_cut(finish_reason, usage["completion_tokens"], body["max_tokens"]):
                _show(f"\n[The answer was cut: {reason}]")
            if stats := event.get("stats"):
                rate = (usage["completion_tokens"] - 1) / max(time.monotonic() - first_token_at, 1e-3)
                drafts = f"{stats['accepted_tokens']} of {stats['drafted_tokens']} drafts accepted"
                _show(f"\n[first token {first_token_at - began:.2f} s, {rate:.0f} tokens/s, {drafts}]", faint=True)
    print("\n")
    return "".join(pieces)


def chat(client: Client, system: str | None, temperature: float | None, max_tokens: int) -> None:
    with suppress(ImportError):
        import readline  # gives input() line editing

        readline.parse_and_bind("set enable-bracketed-paste on")

    body = {"model": client.model["id"], "max_tokens": max_tokens}
    if temperature is not None:
        body["temperature"] = temperature
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    _show(f"{body['model']}. /new starts again, Ctrl-C stops an answer, Ctrl-D leaves.", faint=True, end="\n")
    while True:
        try:
            text = _read_message()
        except EOFError:
            return print()
        if text == "/new":
            messages = opening
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                answer = _answer(client, body | {"messages": asked})
                messages = [*asked, {"role": "assistant", "content": answer}]
            except OSError as error:
                _show(str(error), end="\n")
