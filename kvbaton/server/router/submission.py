"""Packs the sequences that are placed together into as few messages as possible."""

from collections.abc import Iterator
from dataclasses import replace

from kvbaton.server.protocol.messages import Peer, Submit, SubmittedChoice
from kvbaton.server.router.placement import Placement, RemoteWorker
from kvbaton.server.router.sequence import RoutedSequence, SharedPrompt


class Submissions:
    """Builds one `Submit` for each prompt and worker, so a prompt travels once for all choices."""

    def __init__(self) -> None:
        self._submits: dict[tuple[RemoteWorker, SharedPrompt], Submit] = {}

    def add(self, seq: RoutedSequence, placement: Placement) -> None:
        key = placement.worker, seq.shared
        if key not in self._submits:
            params = seq.params
            if seq.only_scores:
                params = replace(params, max_tokens=0, grammar=None)
            self._submits[key] = Submit(
                prompt=seq.prompt,
                params=params,
                choices=[],
                salt=seq.salt,
                num_scored=seq.shared.num_scored,
                group=seq.group,
                weights_id=seq.weights_id,
                trace_context=seq.trace_context,
                always_hand_off=bool(seq.pair),
            )
        choice = SubmittedChoice(
            id=seq.id,
            seed=seq.params.seed,
            answer=list(seq.answer),
            prefills=[prefill.info.peer for prefill in placement.prefills],
            recompute_below=seq.recompute_below,
            is_suspect=seq.is_suspect,
            holders=placement.holders,
        )
        self._submits[key].choices.append(choice)

    def messages(self) -> Iterator[tuple[Peer, Submit]]:
        return ((worker.info.peer, submit) for (worker, _), submit in self._submits.items())
