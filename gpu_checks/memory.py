"""Checks, without a GPU, that every rank of every GPU config in configs/ fits its card.

Each rank loads, warms up and runs its largest steps on the meta device, and a model of torch's allocator counts.
"""

import argparse
import gc
import logging
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_checks.allocator import CachingAllocator
from gpu_checks.deployments import Worker, gpu_files, shipped_worker, worker_flags
from gpu_checks.meta_rank import Headers, meta_rank
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.gpu_memory import NCCL_BYTES, peak_bytes
from kvbaton.engine.models.layers.dspark import TappedResidual
from kvbaton.engine.runner import warm_up
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ListEdit, NewSequence, PrefillChunk, ScheduledSequence, StepPlan
from kvbaton.engine.speculative.verifier import MAX_SCORED_ROWS
from kvbaton.rounding import cdiv

DRY_RUN_MARGIN = 2 * 10**9  # its estimate may be so much too high, and never too low
_LAYERS_OF_A_KIND = 2  # that steps run. Later ones only reuse the blocks that these have freed
_GREEDIEST = SequenceParams(
    max_tokens=64,
    temperature=1.0,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    logprobs=20,
    processed_logprobs=True,
    prompt_logprobs=20,
)


class RankMemory(NamedTuple):
    """All are bytes. A peak is the most that the allocator could not give back, in that phase."""

    stage: int
    weights: int  # with the rotation tables and the runner's buffers
    pool: int
    loading_peak: int
    warm_up_peak: int
    step_peak: int

    @property
    def peak(self) -> int:
        return max(self.loading_peak, self.warm_up_peak, self.step_peak)


def _layer_kinds(config: EngineConfig) -> dict[int | None, Any]:
    """Returns a value for each layer that is equal if two layers have tensors of the same shapes, and no tap."""
    shapes: dict[int | None, list[Any]] = defaultdict(list)
    dspark = getattr(config.model, "dspark", None)
    for layer in dspark.target_layer_ids if dspark else ():
        shapes[layer].append(f"the tap of layer {layer}")
    for spec in config.model.tensors.values():
        if not spec.expert:
            shapes[spec.layer].append(spec.shape)
    return {layer: tuple(own) for layer, own in shapes.items()}


def _without_repeats(layers: dict[int, Any], kinds: dict[int | None, Any]) -> dict[int, Any]:
    seen = Counter[Any]()
    kept = {}
    for number, layer in layers.items():
        seen[kinds[number]] += 1
        widens_the_residual = getattr(layer.attention_residual, "starts_a_sum", False)
        is_tapped = any(isinstance(each, TappedResidual) for each in (layer.attention_residual, layer.mlp_residual))
        if seen[kinds[number]] <= _LAYERS_OF_A_KIND or widens_the_residual or is_tapped:
            kept[number] = layer
    return kept


def _largest_plan(runner: ModelRunner) -> StepPlan:
    """Plans a full chunk at the end of the longest context, beside a full batch with all its drafts and logprobs."""
    config = runner.config
    plan = StepPlan()

    def add(scheduled: ScheduledSequence, tokens: list[int]) -> None:
        slot = scheduled.slot
        plan.sequences.append(scheduled)
        plan.new_sequences.append(NewSequence(slot, serial=0, prompt_length=len(tokens), params=_GREEDIEST))
        plan.token_edits.append(ListEdit(slot, 0, tokens))
        plan.page_edits.append(ListEdit(slot, 0, [0] * cdiv(len(tokens) + runner.max_drafts, runner.page_size)))

    length = runner.context_length - runner.max_drafts
    num_rows = min(config.chunk_size, length - 1)
    chunk = PrefillChunk(length - 1 - num_rows, length - 1, score_from=length - 1 - 2 * MAX_SCORED_ROWS)
    add(ScheduledSequence(slot=0, serial=0, chunk=chunk), [0] * length)
    for slot in range(1, config.options.max_running_requests):
        add(ScheduledSequence(slot, serial=0, num_drafts=runner.max_drafts), [0, 0])
    return plan


def _run_largest_steps(runner: ModelRunner) -> None:
    """Runs two, since a step's results live on while the next one runs."""
    _results = [runner.run_to_end(_largest_plan(runner)) for _ in range(2)]


def simulate_rank(worker: Worker, stage: int, headers: Headers, every_layer: bool = False) -> RankMemory:
    allocator = CachingAllocator(worker.card_bytes - NCCL_BYTES)

    def end_phase() -> int:
        peak = allocator.peak
        allocator.peak = allocator.held
        return peak

    with meta_rank(worker.config, stage, worker.card_bytes, allocator, headers) as runner:
        pool = runner.pool.data.nbytes
        weights = allocator.allocated - pool
        loading_peak = end_phase()
        model: Any = runner.newest.model
        all_layers = model.layers  # which keeps their weights in memory
        if not every_layer:
            model.layers = _without_repeats(all_layers, _layer_kinds(worker.config))
        warm_up.warm_up(runner)
        warm_up.capture_graphs(runner, runner.newest)  # `warm_up` does these two only on a CUDA device
        warm_up.run_large_steps(runner)
        runner.reset()
        warm_up_peak = end_phase()
        _run_largest_steps(runner)
        return RankMemory(stage, weights, pool, loading_peak, warm_up_peak, end_phase())


def simulate_worker(worker: Worker, every_layer: bool = False) -> Iterator[RankMemory]:
    """Yields one rank of each stage that is unlike all earlier ones. A stage's ranks all have the same shapes."""
    kinds = _layer_kinds(worker.config)
    sent_by_kind: dict[Any, list[Any]] = {}
    sent = None
    for number, stage in enumerate(worker.config.stages):
        kind = (stage.is_first, stage.is_last, *(kinds[layer] for layer in stage.layers))
        if kind not in sent_by_kind:
            headers = Headers(received=None if sent is None else deque(sent), sent=[])
            gc.disable()  # so that the figures do not depend on when it runs
            try:
                rank = simulate_rank(worker, number, headers, every_layer)
            finally:
                gc.enable()
            yield rank
            sent_by_kind[kind] = headers.sent
        sent = sent_by_kind[kind]


def dry_run_peak(worker: Worker, stage: int) -> int:
    config = worker.config
    return peak_bytes(config, config.stages[stage], config.num_pool_pages(worker.card_bytes))


def failures(worker: Worker, rank: RankMemory) -> list[str]:
    found = []
    if (missing := rank.peak + NCCL_BYTES - worker.card_bytes) > 0:
        found.append(f"is {missing / 1e9:.1f} GB short, with {NCCL_BYTES / 1e9:.0f} GB for NCCL")
    if not 0 <= (error := dry_run_peak(worker, rank.stage) - rank.peak) <= DRY_RUN_MARGIN:
        found.append(f"is {error / 1e9:+.1f} GB off in --dry-run")
    return [f"{worker.name}, stage {rank.stage}, {text}" for text in found]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--configs", nargs="+", choices=gpu_files(), default=gpu_files(), metavar="NAME")
    parser.add_argument("--every-layer", action="store_true", help="run repeated layers too, which is far slower")
    args = parser.parse_args()
    logging.getLogger("kvbaton").setLevel(logging.ERROR)
    print("| Worker | Stage | Card, GB | Weights | Pool | Loading | Warm-up | Largest step | `--dry-run` | Spare |")
    print("|---" * 10 + "|")
    found = []
    for worker in (shipped_worker(file, flags) for file in args.configs for flags in worker_flags(file)):
        for rank in simulate_worker(worker, args.every_layer):
            sizes = (worker.card_bytes, *rank[1:], dry_run_peak(worker, rank.stage), worker.card_bytes - rank.peak)
            print(f"| {worker.name} | {rank.stage} |", *(f"{size / 1e9:.1f} |" for size in sizes), flush=True)
            found += failures(worker, rank)
    print("", *found, f"{len(found)} failures", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
