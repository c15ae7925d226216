"""Keeps the sequences' page tables on the device between steps, so that only changes are written."""

import torch

from kvbaton.engine.runner.device import InputBuffer
from kvbaton.engine.runner.sequences import RunnerSequence


class PageTables:
    """Has one row for each sequence slot.

    A row is written when a pass needs it, and not when a plan changes it. With pipeline stages,
    an older step may still have to run the sequence that had the slot before.
    """

    def __init__(self, num_slots: int, max_pages: int, device: torch.device) -> None:
        self._buffer = InputBuffer(num_slots, max_pages, device)
        self.tensor = self._buffer.tensor
        self._serials = [-1] * num_slots  # of the sequence whose pages each row has

    def update(self, seq: RunnerSequence) -> None:
        """Makes row `seq.slot` start with the sequence's pages."""
        if self._serials[seq.slot] != seq.serial:
            self._serials[seq.slot] = seq.serial
            seq.num_pages_in_table = 0
        start = seq.num_pages_in_table
        if start < len(seq.pages):
            self._buffer.write(seq.slot, start, seq.pages[start:])
            seq.num_pages_in_table = len(seq.pages)
