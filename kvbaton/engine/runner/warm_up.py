"""Does at start all that a first request would otherwise wait for. Overwrites page 0."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

import torch

from kvbaton.engine.cache.pool import DeviceMemory
from kvbaton.engine.runner.batch import ForwardPass
from kvbaton.engine.runner.device import upload
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ScheduledSequence, StepResult
from kvbaton.engine.speculative.drafters import MtpDrafter, StandaloneDrafter
from kvbaton.engine.speculative.verifier import SCORED_ROWS
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv

if TYPE_CHECKING:
    from kvbaton.engine.runner.runner import ModelRunner

log = logging.getLogger(__name__)


def warm_up(runner: ModelRunner) -> None:
    _load_kernels(runner)
    if runner.ops.device.type != "cuda":
        return
    began, free = time.monotonic(), runner.free_memory()
    log.info("capturing CUDA graphs, and trying the largest step")
    try:
        num_graphs = capture_graphs(runner)
        run_large_steps(runner)
    except torch.OutOfMemoryError:
        raise InputError(
            f"the graphs and the largest step do not fit in the {free / 1e9:.3g} GB beside the weights and the pool; "
            "lower --mem-fraction-static, --chunked-prefill-size or --max-running-requests"
        ) from None
    seconds, used = time.monotonic() - began, free - runner.free_memory()
    log.info(
        "%d graphs in %.0f s; they and the largest step take %.3g of %.3g GB",
        num_graphs,
        seconds,
        used / 1e9,
        free / 1e9,
    )


def _run(runner: ModelRunner, seq: ScheduledSequence) -> list[StepResult]:
    return runner.step([seq]) + runner.finish_steps()


def _sequence(runner: ModelRunner, length: int, num_drafts: int, params: SequenceParams) -> ScheduledSequence:
    """One that decodes."""
    num_tokens, pages = length - num_drafts, [0] * cdiv(length, runner.page_size)
    seq = ScheduledSequence("", [0] * num_tokens, pages, start=num_tokens - 1, stop=num_tokens, samples=True)
    return seq._replace(num_drafts=num_drafts, prompt_length=num_tokens, params=params)


def _load_kernels(runner: ModelRunner) -> None:
    sparse_length = max(*runner.dense_contexts, 1) + 1  # so that any indexer runs
    length = min(runner.context_length, sparse_length + runner.max_drafts)
    num_drafts = min(runner.max_drafts, length - 2)
    for result in _run(runner, _sequence(runner, length, num_drafts, SequenceParams(max_tokens=num_drafts + 1))):
        # As a step does when its batch has prompt rows too, and when it reports logprobs.
        hidden = runner.ops.read(result.hidden[:, None], upload([0], runner.ops.device))
        runner.ops.log_softmax(runner.newest.model.logits(hidden))
    if isinstance(runner.pool.memory, DeviceMemory):
        runner.pool.memory.checksums([0])


def capture_graphs(runner: ModelRunner) -> int:
    """Of every pass that a step without prompt rows can have. Returns how many there are."""
    weights = runner.newest
    passes: list[tuple[ForwardPass, int]] = []
    if len(runner.config.stages) == 1:
        passes.append((weights.model.forward, runner.max_decode_rows))
    elif weights.recorded_stage:
        passes.append((weights.recorded_stage.forward, runner.max_decode_rows))
    if runner.draft_model:
        passes.append((runner.draft_model.forward, runner.max_decode_rows))
    if isinstance(weights.drafter, MtpDrafter | StandaloneDrafter) and runner.max_drafts:
        passes.append((weights.drafter.next_logits, runner.config.options.max_running_requests))
    return weights.batch_runner.record_all(passes)


def run_large_steps(runner: ModelRunner) -> None:
    """A full chunk beside a full batch, where its scratch is largest, and halves of that for the other tiles."""
    length = runner.context_length
    most_rows = min(runner.config.chunk_size + runner.max_decode_rows, length - 1)
    if not any(runner.dense_contexts):  # without an indexer, a longer context takes only more time
        length = most_rows + 1
    seq = _sequence(runner, length, 0, SequenceParams(prompt_logprobs=1))
    for halvings in range(most_rows.bit_length()):
        start = length - 1 - (most_rows >> halvings)
        chunk = seq._replace(start=start, stop=length - 1, samples=False, score_from=length - 1 - SCORED_ROWS)
        results = _run(runner, chunk)
    for result in results:  # only the last stage has any
        for halvings in range(runner.max_decode_rows.bit_length()):
            hidden = result.hidden.repeat(runner.max_decode_rows >> halvings, 1)
            runner.ops.log_softmax(runner.newest.model.logits(hidden))
