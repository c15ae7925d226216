"""Decides which ends of prompts and answers are kept, so that a next turn can go on from there."""

from typing import NamedTuple

from kvbaton.engine.cache.allocator import PageAllocator
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.engine.scheduler.step import GENERATION_PROMPT_TOKENS, PrefillChunk, answer_end, resumable_end

# An end takes a whole page, so it is not kept if a next turn would compute only this many more tokens without it.
_FEW_TOKENS = 16


class KeptEnd(NamedTuple):
    page: int
    num_tokens: int  # in that page


class EndKeeper:
    """Keeps two ends of a turn, since the next prompt may leave out the answer's reasoning.

                  the prompt                       the answer
        ... how are you? <user> <assistant> <think> ... fine, thanks. <eos>
                      ^                                    ^
                      a copy of the page, from before      the sequence's own last page,
                      the template's cue for the answer    once it has finished

    Both lie a few tokens before the last that was computed, at a point that the page can be taken
    back to by clearing bytes. That clearing is called *trimming*, and makes the page a pure function
    of its tokens. The caller trims beside the steps, and then calls `on_trimmed`.

    An end has its key from the start, so that a next turn which comes at once still finds it. A step
    may copy it even then, since it reads nothing that trimming clears. But no other worker may be
    sent it, and the hold on it keeps it out of the host tier.
    """

    def __init__(self, allocator: PageAllocator) -> None:
        self._allocator = allocator
        self.untrimmed: dict[int, list[bytes]] = {}  # for each such page, the keys of the pages before it
        self.num_kept = 0
        self.num_skipped = 0  # for lack of a page

    def wants_prompt_end(self, seq: Sequence, chunk: PrefillChunk) -> bool:
        """Says whether this chunk reaches the cue, and leaves an end before it that is worth a page."""
        cue = seq.prompt_length - GENERATION_PROMPT_TOKENS
        end = resumable_end(chunk.start, chunk.stop)
        if not (seq.keeps_ends and end <= cue <= chunk.stop):
            return False
        is_in_page_of_cue = end % seq.page_size and end // seq.page_size == cue // seq.page_size
        return bool(is_in_page_of_cue) and self._is_worth_keeping(seq, end, seq.prompt_length)

    def keep_prompt_end(self, seq: Sequence, chunk: PrefillChunk) -> list[KeptEnd]:
        """Takes over the hold on the page into which a step has copied the end."""
        assert chunk.end_page is not None
        kept = self._keep(seq, chunk.end_page, resumable_end(chunk.start, chunk.stop))
        self._allocator.release(chunk.end_page)
        return kept

    def keep_answer_end(self, seq: Sequence, last_start: int) -> list[KeptEnd]:
        """Takes a sequence that has just finished, in a step from the position `last_start`."""
        end = answer_end(last_start, seq.num_computed, seq.page_size)
        if end is None or not self._is_worth_keeping(seq, end, len(seq.tokens)):
            return []
        return self._keep(seq, seq.pages[seq.next_page_index], end)

    def on_trimmed(self, page: int) -> None:
        """Lets go of the page. The pages before it count as used later, so that they outlast it."""
        earlier_pages = self._allocator.find_run(self.untrimmed.pop(page))
        self._allocator.hold_all(earlier_pages)
        self._allocator.release_all([*earlier_pages, page])

    def _is_worth_keeping(self, seq: Sequence, end: int, length: int) -> bool:
        without_it = max(end - end % seq.page_size, seq.latest_end)
        return length - without_it > _FEW_TOKENS and end > without_it and seq.end_key(end) not in self._allocator

    def _keep(self, seq: Sequence, page: int, end: int) -> list[KeptEnd]:
        index, num_tokens = divmod(end, seq.page_size)
        if not self._allocator.publish(page, seq.end_key(end)):
            return []
        self._allocator.hold(page)
        self.untrimmed[page] = [seq.page_key(earlier) for earlier in range(index)]
        self.num_kept += 1
        seq.latest_end = end
        self._supersede_earlier_turns(seq)
        return [KeptEnd(page, num_tokens)]

    def _supersede_earlier_turns(self, seq: Sequence) -> None:
        """Gives up the ends that this prompt has gone past, or a conversation would leave two for every turn."""
        stop = min(seq.prompt_length - _FEW_TOKENS, seq.latest_end - 1)
        for index in range(seq.num_pages_for(stop)):
            for key in seq.ends_in(self._allocator.ends, index, stop):
                self._allocator.supersede(key)
