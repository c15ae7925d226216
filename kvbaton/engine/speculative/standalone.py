"""Drafts with a smaller model, whose fields lie in the same pages as the target model's."""

from torch import Tensor

from kvbaton.engine.runner.batch import Batch, ForwardPass
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.speculative.drafter import Drafter, DrafterTools, draft_token_by_token


class StandaloneDrafter(Drafter):
    def __init__(self, tools: DrafterTools) -> None:
        super().__init__(tools)
        assert tools.draft_model is not None
        self._model = tools.draft_model

    @staticmethod
    def num_slots(num_drafts: int) -> int:
        return num_drafts

    def draft(self, parts: list[SequenceStep]) -> list[list[int]]:
        return draft_token_by_token(parts, self._next_logits, self.tools)

    def forward_passes(self) -> dict[ForwardPass, int]:
        return {self._next_logits: self.tools.max_sequences}

    def _next_logits(self, batch: Batch) -> Tensor:
        return self._model.logits(self._model.forward(batch))
