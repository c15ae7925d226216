"""The sequences' page tables, which stay on the device between steps so that only their changes are written."""

import torch

from kvbaton.engine.runner.device import InputBuffer
from kvbaton.engine.runner.step_deltas import catch_up
from kvbaton.lru import LRU


class PageTables:
    """A line for each sequence, which keeps it from pass to pass wherever it stands in the batch.

    A line is found by the `id` of the sequence's list of pages. That is only a guess at which line needs the least
    writing: whatever the line held, it ends up equal to the list.
    """

    def __init__(self, max_sequences: int, max_pages: int, device: torch.device) -> None:
        self._buffer = InputBuffer(max_sequences, max_pages, device)
        self.tensor = self._buffer.tensor
        self._contents: list[list[int]] = [[] for _ in range(max_sequences)]
        self._lines = LRU[int, int]((~line, line) for line in range(max_sequences))  # no list has a negative `id`
        self._latest_lines: list[int] = []  # of the last batch
        self._latest_contents: list[list[int]] = []

    def place(self, page_lists: list[list[int]]) -> list[int]:
        """The line of each of a batch's lists."""
        if page_lists == self._latest_contents:  # as in each later pass of a step
            return self._latest_lines
        for pages in page_lists:  # first, so that a newcomer takes no line that this batch has a use for
            if id(pages) in self._lines:
                self._lines.move_to_end(id(pages))
        self._latest_lines = [self._place(pages) for pages in page_lists]
        self._latest_contents = [self._contents[line] for line in self._latest_lines]
        return self._latest_lines

    def _place(self, pages: list[int]) -> int:
        if id(pages) not in self._lines:
            _, line = self._lines.evict()
            self._lines.use(id(pages), line)
        line = self._lines[id(pages)]
        num_kept = catch_up(self._contents[line], pages)
        if num_kept < len(pages):
            self._buffer.write(line, num_kept, pages[num_kept:])
        return line
