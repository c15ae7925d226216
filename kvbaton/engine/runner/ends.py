"""Does a step's share of keeping ends. `scheduler/end_keeper.py` decides, and explains what those are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.scheduler.step import answer_end, resumable_end

if TYPE_CHECKING:
    from kvbaton.engine.cache.pool import PagePool
    from kvbaton.engine.speculative.draft_state import DraftState


def copy_prompt_ends(pool: PagePool, parts: list[SequenceStep], draft_state: DraftState | None = None) -> None:
    """Follows a pass at once, since the next pass overwrites the state. Only the last stage has draft state."""
    for part in parts:
        if part.end_page is not None:
            end = resumable_end(part.start, part.stop)
            pool.copy(part.seq.pages[end // pool.page_size], part.end_page)
            if draft_state:
                draft_state.set_carry(part, part.end_page, end)


def take_back_answers(parts: list[SequenceStep], draft_state: DraftState, page_size: int) -> None:
    """Gives the last page of each answer that has just finished the carry of its end, while the step's rows exist."""
    for part in parts:
        if part.seq.has_ended and part.result.tokens:
            end = answer_end(part.start, part.start + len(part.result.tokens), page_size)
            if end is not None:
                draft_state.take_back(part, end)
