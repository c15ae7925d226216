"""Keeps the pages' draft state up to date, whichever drafter runs, and even if none does."""

from torch import Tensor

from kvbaton.engine.models.family import Model
from kvbaton.engine.runner.batch import BatchRows, BatchRunner, ForwardPass
from kvbaton.engine.runner.device import SampledTokens, upload
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.speculative.carries import carry_pages


class DraftState:
    """Has every writer of draft state see each pass of the target model, and commit the pass.

    The checkpoints choose the writers, because they choose a page's fields. If a flag could turn a
    writer off, pages with one key would no longer be interchangeable. There are three writers:

        an MTP layer's           observes inside `Model.forward`, and commits the pages' carries
        DSpark's                 observes inside `Model.forward`, and has nothing to commit
        a draft model            observes by a pass of its own, and has nothing to commit
    """

    def __init__(
        self,
        model: Model,
        draft_model: Model | None,
        batch_runner: BatchRunner,
        sampled: SampledTokens,
        page_size: int,
    ) -> None:
        self._writer = model.draft_state
        self._draft_model = draft_model
        self._batch_runner = batch_runner
        self._sampled = sampled
        self._page_size = page_size

    def forward_passes(self) -> list[ForwardPass]:
        """Lists the passes that `observe` runs."""
        return [self._draft_model.forward] if self._draft_model else []

    def observe(self, rows: BatchRows) -> None:
        """Follows the target model's pass over these rows."""
        for forward in self.forward_passes():
            self._batch_runner.run(forward, rows)

    def commit(self, parts: list[SequenceStep], samples: list[int], hidden: Tensor) -> None:
        """Gives each page the hidden state of its last accepted row. The host does not wait."""
        if self._writer:
            pages = carry_pages(parts, samples, self._sampled, self._page_size)
            self._writer.commit(pages, hidden)

    def rewind(self, part: SequenceStep) -> None:
        """Corrects `commit` for a result that ends before a row whose logits are not finite.

        The device took that row to be accepted. Its page may yet be shared, so the page gets the
        last good row's carry.
        """
        if part.result.tokens:
            self.take_back(part, part.start + len(part.result.tokens))

    def take_back(self, part: SequenceStep, end: int) -> None:
        """Makes a collected step's page end after that many tokens, and waits until it does."""
        if self._writer:
            self.set_carry(part, part.seq.pages[(end - 1) // self._page_size], end)
            self._sampled.wait()

    def set_carry(self, part: SequenceStep, page: int, end: int) -> None:
        """Gives a page the carry for going on after `end` tokens, the last of which is in the part's rows."""
        if self._writer:
            hidden = part.result.batch_hidden[part.result.rows.start + end - 1 - part.start][None]
            self._writer.commit(upload([page], hidden.device), hidden)
