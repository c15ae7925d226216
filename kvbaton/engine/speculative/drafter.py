"""Defines what a drafter is: the proposer of draft tokens that `--speculative-algorithm` chooses.

To add one, subclass `Drafter` in a module of its own, and name the class in `registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor

from kvbaton.engine.models.family import Model
from kvbaton.engine.runner.batch import BatchRows, BatchRunner, ForwardPass
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.sampling.sampler import Sampler, SampleRows
from kvbaton.engine.speculative.registry import DRAFTERS


class DrafterTools(NamedTuple):
    model: Model  # the target model's last stage
    draft_model: Model | None  # from `--speculative-draft-model-path`
    batch_runner: BatchRunner
    sampler: Sampler
    max_sequences: int
    page_size: int


class Drafter(ABC):
    """Guesses the next tokens. A runner makes one drafter for each set of weights.

    A draft may depend only on the sequence's tokens and pages, so that it is the same on every
    worker. A drafter never writes committed state: `DraftState` does, whichever drafter runs. What
    a drafter derives from the tokens, it may keep in `RunnerSequence.caches`.
    """

    def __init__(self, tools: DrafterTools) -> None:
        self.tools = tools

    @staticmethod
    def num_slots(num_drafts: int) -> int:
        """Says how many token slots `draft` writes, from the pending token's slot on.

        The scheduler gives the sequence pages for these slots, but never past its `max_tokens`.
        """
        return 0

    @abstractmethod
    def draft(self, parts: list[SequenceStep]) -> list[list[int]]:
        """Returns up to `part.num_drafts` tokens, or the sampler's placeholders, for each part.

        The parts come sorted by `num_drafts`, highest first, and each asks for at least one draft.
        """

    def run_idle_passes(self, own_depth: int, deepest: int) -> None:  # noqa: B027
        """Serves other data-parallel groups, which draft up to `deepest` tokens in this step.

        Only a drafter whose layers have routed experts needs this. It is called after `draft`, or in
        its place with an `own_depth` of 0.
        """

    def forward_passes(self) -> dict[ForwardPass, int]:
        """Lists the passes that `draft` runs, each with its most rows, for a GPU to capture at start."""
        return {}


def find_drafter(algorithm: str) -> type[Drafter] | None:
    return None if algorithm == "none" else resolve_name(DRAFTERS[algorithm])


def sample_drafts(
    parts: list[SequenceStep],
    num_drafts: int,
    logits_after: Callable[[list[int], int], Tensor],
    sampler: Sampler,
) -> list[list[int]]:
    """Samples up to `num_drafts` for each part, one depth at a time.

    `logits_after(tokens, depth)` gets the latest token of each part that still drafts. The noise is
    that which the target model will use, so a good guess is the target's own sample.
    """
    drafts: list[list[int]] = [[] for _ in parts]
    sample_rows = [SampleRows(part.seq, own) for part, own in zip(parts, drafts, strict=True)]
    tokens = [part.seq.tokens[-1] for part in parts]
    count = len(parts)
    for depth in range(num_drafts):
        while parts[count - 1].num_drafts <= depth:
            count -= 1
        logits = sampler.process(logits_after(tokens[:count], depth), sample_rows[:count], drafting=True)
        tokens = sampler.sample(logits, sample_rows[:count])
        for own, token in zip(drafts, tokens, strict=False):
            own.append(token)
    return drafts


def draft_token_by_token(
    parts: list[SequenceStep],
    next_logits: ForwardPass,
    tools: DrafterTools,
) -> list[list[int]]:
    """Runs `next_logits` once for each draft, with one row for each sequence that still drafts."""
    sequences = [part.seq for part in parts]

    def logits_after(tokens: list[int], depth: int) -> Tensor:
        starts = [part.start + depth for part in parts[: len(tokens)]]
        stops = [start + 1 for start in starts]
        return tools.batch_runner.run(next_logits, BatchRows(sequences[: len(tokens)], starts, stops, tokens))

    return sample_drafts(parts, parts[0].num_drafts, logits_after, tools.sampler)
