"""Drafts with the checkpoint's multi-token prediction (MTP) layer."""

from torch import Tensor

from kvbaton.engine.runner.batch import Batch, ForwardPass
from kvbaton.engine.runner.device import upload
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.speculative.drafter import Drafter, DrafterTools, draft_token_by_token


class MtpDrafter(Drafter):
    """Starts from the last page's carry, and then feeds the MTP layer its own output."""

    def __init__(self, tools: DrafterTools) -> None:
        super().__init__(tools)
        assert tools.model.mtp is not None
        self._model = tools.model
        self._mtp = tools.model.mtp
        self._ops = tools.model.ops
        # Each sequence's latest hidden state. It never moves, since captured passes read and write it.
        max_rows = self._ops.padded_batch_size(tools.max_sequences) or tools.max_sequences
        hidden_size = self._mtp.carry.shape[2]
        self._hidden = self._ops.empty(max_rows, hidden_size).zero_()

    @staticmethod
    def num_slots(num_drafts: int) -> int:
        return num_drafts

    def draft(self, parts: list[SequenceStep]) -> list[list[int]]:
        page_size = self.tools.page_size
        last_pages = [part.seq.pages[(part.start - 1) // page_size] for part in parts]
        carry_slots = upload(last_pages, self._ops.device)
        self._ops.read(self._mtp.carry, carry_slots, out=self._hidden[: len(parts)])
        return draft_token_by_token(parts, self._next_logits, self.tools)

    def run_idle_passes(self, own_depth: int, deepest: int) -> None:
        for _ in range(own_depth, deepest):
            self.tools.batch_runner.run_idle(self._next_logits, self._mtp.run_idle_pass)

    def forward_passes(self) -> dict[ForwardPass, int]:
        return {self._next_logits: self.tools.max_sequences}

    def _next_logits(self, batch: Batch) -> Tensor:
        previous_hidden = self._hidden[: len(batch.tokens)]
        hidden = self._mtp.forward(self._model.embed(batch), previous_hidden, batch)
        # Each sequence has one row, which is its own previous row. So this is a plain copy, made by
        # an op that can be captured.
        self._ops.read(hidden[:, None], batch.previous_rows, out=previous_hidden)
        return self._model.logits(hidden, draft=True)
