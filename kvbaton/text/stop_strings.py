"""Ends a streamed text at a stop string, without ever giving out the start of one."""

from collections.abc import Sequence


def partial_marker_start(text: str, markers: Sequence[str]) -> int:
    """Returns where the longest tail of `text` begins that could still grow into one of the markers.

    If there is no such tail, it returns the text's length.
    """
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        if at >= 0:
            start = at
    return start


class StopStrings:
    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held_back = ""  # text that may be the start of a stop string
        self.matched: str | None = None

    def add(self, new_text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to give out."""
        text = self._held_back + new_text
        found = self._find(text) if may_stop else None
        if found:
            start, self.matched = found
            self._held_back = ""
            return text[: start + len(self.matched)] if self._include_stop else text[:start]
        end = partial_marker_start(text, self._stops)
        self._held_back = text[end:]
        return text[:end]

    def flush(self) -> str:
        text = self._held_back
        self._held_back = ""
        return text

    def _find(self, text: str) -> tuple[int, str] | None:
        """Returns the earliest stop string that ends in the new text, after the index at which it starts."""
        found = []
        for stop in self._stops:
            earliest_start = max(0, len(self._held_back) - len(stop) + 1)
            start = text.find(stop, earliest_start)
            if start >= 0:
                found.append((start, stop))
        return min(found, default=None)
