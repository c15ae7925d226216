"""Does at start all that a first request would otherwise wait for. Overwrites page 0."""

import logging
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from kvbaton.engine.cache.pool import DeviceMemory
from kvbaton.engine.runner.batch import ForwardPass, Turn
from kvbaton.engine.runner.device import upload
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.weight_sets import WeightSet
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import PrefillChunk, StepResult, plan_alone
from kvbaton.engine.speculative.verifier import MAX_SCORED_ROWS
from kvbaton.refusals import NoRoomError
from kvbaton.rounding import cdiv

log = logging.getLogger(__name__)


def warm_up(runner: ModelRunner) -> None:
    """Must come before the first plan of a scheduler, on all the ranks at the same time."""
    torch.cuda.empty_cache()  # of what loading has freed. NCCL is about to allocate, and cannot make torch do this
    _load_kernels(runner)
    if runner.ops.device.type == "cuda":
        _prepare_gpu(runner)
    runner.reset()


def _prepare_gpu(runner: ModelRunner) -> None:
    began = time.monotonic()
    free_before, _ = torch.cuda.mem_get_info(runner.ops.device)
    log.info("capturing CUDA graphs, and trying the largest step")
    try:
        num_graphs = capture_graphs(runner, runner.newest)
        run_large_steps(runner)
    except torch.OutOfMemoryError:
        raise NoRoomError(
            f"the graphs and the largest step do not fit in the {free_before / 1e9:.3g} GB beside "
            "the weights and the pool; "
            "lower --mem-fraction-static, --chunked-prefill-size or --max-running-requests"
        ) from None
    free_after, _ = torch.cuda.mem_get_info(runner.ops.device)
    log.info(
        "%d graphs in %.0f s; they and the largest step take %.3g of %.3g GB",
        num_graphs,
        time.monotonic() - began,
        (free_before - free_after) / 1e9,
        free_before / 1e9,
    )


def _longest_dense_context(runner: ModelRunner) -> int:
    """Returns the length past which every model's indexer runs, or 0 if no model has an indexer."""
    return max(checkpoint.config.sparsest_context for checkpoint in runner.config.checkpoints.values())


def _load_kernels(runner: ModelRunner) -> None:
    """Runs one step that drafts and decodes, in a context so long that any indexer runs."""
    sparse_length = max(_longest_dense_context(runner), 1) + 1
    length = min(runner.context_length, sparse_length + runner.max_drafts)
    num_drafts = min(runner.max_drafts, length - 2)
    plan = plan_alone(
        tokens=[0] * (length - num_drafts),
        pages=[0] * cdiv(length, runner.page_size),
        params=SequenceParams(max_tokens=num_drafts + 1),
        num_drafts=num_drafts,
    )
    for result in runner.run_to_end(plan):
        # A step calls these two ops when its batch has prompt rows too, and when it reports logprobs.
        hidden = runner.ops.read(result.hidden[:, None], upload([0], runner.ops.device))
        runner.ops.log_softmax(runner.newest.model.logits(hidden))
    if isinstance(runner.pool.memory, DeviceMemory):
        runner.pool.memory.checksums([0])


def warm_up_update(runner: ModelRunner, weights: WeightSet, turn: Turn = nullcontext) -> None:
    """Captures a GPU's graphs for new weights. All the ranks of a stage must take their turns after the same steps."""
    if runner.ops.device.type == "cuda":
        began = time.monotonic()
        num_graphs = capture_graphs(runner, weights, turn)
        log.info("%d graphs for the new weights in %.0f s", num_graphs, time.monotonic() - began)


def capture_graphs(runner: ModelRunner, weights: WeightSet, turn: Turn = nullcontext) -> int:
    """Captures every pass that a step without prompt rows can have, and returns the count."""

    @contextmanager
    def turn_with_clear_buffers() -> Iterator[None]:
        with turn():
            if weights.captured_stage:
                weights.captured_stage.clear()
            yield

    max_rows_by_pass: dict[ForwardPass, int] = {}
    if len(runner.config.stages) == 1:
        max_rows_by_pass[weights.model.forward] = runner.max_decode_rows
    elif weights.captured_stage:
        max_rows_by_pass[weights.captured_stage.forward] = runner.max_decode_rows
    for forward in weights.draft_state.forward_passes():
        max_rows_by_pass[forward] = runner.max_decode_rows
    if weights.drafter and runner.max_drafts:
        max_rows_by_pass |= weights.drafter.forward_passes()
    return weights.batch_runner.capture_all(max_rows_by_pass, turn_with_clear_buffers)


def run_large_steps(runner: ModelRunner) -> None:
    """Runs as many rows as a full chunk and a full batch, whose scratch memory is the largest.

    It then halves the rows again and again, which compiles the kernels for the other tile sizes.
    """
    length = runner.context_length
    most_rows = min(runner.config.chunk_size + runner.max_decode_rows, length - 1)
    if not _longest_dense_context(runner):  # without an indexer, a longer context only takes more time
        length = most_rows + 1
    # Equal rows would all choose the same experts, and leave the other ranks' experts untried.
    varied = random.Random(runner.mesh.dp.rank).choices(range(runner.config.model.vocab_size), k=most_rows + 1)
    tokens = [0] * (length - len(varied)) + varied
    pages = [0] * cdiv(length, runner.page_size)
    stop = length - 1
    results: list[StepResult] = []
    for halvings in range(most_rows.bit_length()):
        chunk = PrefillChunk(stop - (most_rows >> halvings), stop, score_from=stop - MAX_SCORED_ROWS)
        plan = plan_alone(tokens, pages, SequenceParams(prompt_logprobs=1), chunk=chunk)
        results = runner.run_to_end(plan)
    for result in results:  # only the last stage has any
        for halvings in range(runner.max_decode_rows.bit_length()):
            hidden = result.hidden.repeat(runner.max_decode_rows >> halvings, 1)
            logits = runner.newest.model.logits(hidden)
            runner.ops.log_softmax(logits)
            if dspark := runner.newest.model.dspark:
                dspark.add_markov_bias(logits, upload([0] * len(logits), runner.ops.device))
