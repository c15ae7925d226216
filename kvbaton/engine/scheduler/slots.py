"""Writes each step's plan as a delta. `runner/sequences.py` is the other end."""

import itertools
from dataclasses import dataclass, replace

from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.engine.scheduler.step import (
    ListEdit,
    NewSequence,
    PrefillChunk,
    ScheduledSequence,
    StepPlan,
)


@dataclass(slots=True)
class _Slot:
    """Records how much of one admitted sequence the runner has been told."""

    index: int
    serial: int
    is_announced: bool = False
    num_tokens_sent: int = 0
    num_pages_sent: int = 0  # leading pages, of which none has been replaced since


class SequenceSlots:
    """Gives each admitted sequence one of `max_running` sequence slots, by which plans name it.

    A slot may be given again while an earlier step still runs its last sequence. A retracted
    sequence loses its slot, and is a new sequence to the runner when it is admitted again.
    """

    def __init__(self, num_slots: int) -> None:
        self._slots: dict[Sequence, _Slot] = {}  # in order of admission
        self._free_indices = list(reversed(range(num_slots)))
        self._freed_since_last_plan: list[int] = []
        self._serials = itertools.count(1)

    def assign(self, seq: Sequence) -> None:
        self._slots[seq] = _Slot(self._free_indices.pop(), next(self._serials))

    def release(self, seq: Sequence) -> None:
        """Frees the sequence's slot, if it has one."""
        slot = self._slots.pop(seq, None)
        if slot is None:
            return
        self._free_indices.append(slot.index)
        if slot.is_announced:
            self._freed_since_last_plan.append(slot.index)

    def on_pages_replaced(self, seq: Sequence, first_index: int) -> None:
        """Must be called for every change to `seq.pages` that is not an append."""
        slot = self._slots.get(seq)
        if slot:
            slot.num_pages_sent = min(slot.num_pages_sent, first_index)

    def schedule(
        self,
        seq: Sequence,
        chunk: PrefillChunk | None,
        num_drafts: int,
        copy_from: int | None,
    ) -> ScheduledSequence:
        slot = self._slots[seq]
        return ScheduledSequence(slot.index, slot.serial, chunk, num_drafts, copy_from)

    def write_plan(self, scheduled: dict[Sequence, ScheduledSequence]) -> StepPlan:
        """Returns the plan that runs these sequences, with whatever the runner lacks of them."""
        if not scheduled:
            return StepPlan()  # the caller may drop it, so the freed slots wait for a later plan
        plan = StepPlan(list(scheduled.values()), freed_slots=self._freed_since_last_plan)
        self._freed_since_last_plan = []
        for seq in scheduled:
            slot = self._slots[seq]
            if not slot.is_announced:
                plan.new_sequences.append(self._announce(seq, slot))
            if slot.num_tokens_sent < len(seq.tokens):
                start = slot.num_tokens_sent
                plan.token_edits.append(ListEdit(slot.index, start, seq.tokens[start:]))
                slot.num_tokens_sent = len(seq.tokens)
            if slot.num_pages_sent < len(seq.pages):
                start = slot.num_pages_sent
                plan.page_edits.append(ListEdit(slot.index, start, seq.pages[start:]))
                slot.num_pages_sent = len(seq.pages)
        return plan

    def _announce(self, seq: Sequence, slot: _Slot) -> NewSequence:
        new = NewSequence(slot.index, slot.serial, seq.prompt_length, seq.params, seq.weights_id)
        sibling = self._latest_sibling(seq)
        slot.is_announced = True
        if sibling is None or seq.params is None or sibling.params is None:
            return new
        if replace(sibling.params, seed=seq.params.seed) != seq.params:
            return new
        sibling_slot = self._slots[sibling].index
        return new._replace(params=None, sibling_slot=sibling_slot, seed=seq.params.seed)

    def _latest_sibling(self, seq: Sequence) -> Sequence | None:
        """Finds another choice of the same request that the runner has already."""
        if seq.group:
            for other, slot in reversed(self._slots.items()):
                if other.group == seq.group and slot.is_announced:
                    return other
        return None
