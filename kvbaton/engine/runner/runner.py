"""Runs the scheduler's plans on one rank: `launch` gives the device a step, and `collect` reads it."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.lockstep import BatchBounds, agree_on_batches
from kvbaton.engine.distributed.mesh import make_mesh
from kvbaton.engine.distributed.pipeline import StageRing
from kvbaton.engine.fingerprint import Fingerprint, json_digest
from kvbaton.engine.hardware import num_cores
from kvbaton.engine.runner.batch import BatchRows, rows_with_drafts
from kvbaton.engine.runner.device import (
    SampledTokens,
    free_memory,
    refuse_if_no_room,
    use_device,
    warn_if_gpu_is_taken,
)
from kvbaton.engine.runner.ends import copy_prompt_ends, take_back_answers
from kvbaton.engine.runner.sequences import RunnerSequences, SequenceStep
from kvbaton.engine.runner.stage import PipelineStage
from kvbaton.engine.runner.weight_sets import WeightSet, WeightSets
from kvbaton.engine.sampling.grammar import ConvertVocabulary, GrammarCompiler
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.engine.scheduler.context_drafts import ContextLimits
from kvbaton.engine.scheduler.scheduler import SchedulerConfig
from kvbaton.engine.scheduler.step import StepOutput, StepPlan, StepResult
from kvbaton.engine.speculative.drafter import find_drafter
from kvbaton.engine.speculative.verifier import Verification, Verifier
from kvbaton.kernels import load_backend
from kvbaton.refusals import InputError


@dataclass(slots=True)
class _WeightsBatch:
    """Holds the sequences of a step that run on one set of weights."""

    weights: WeightSet
    parts: list[SequenceStep]  # empty if only other data-parallel groups have rows for these weights
    bounds: BatchBounds  # which hold in every such group
    verification: Verification | None = None


@dataclass(slots=True)
class LaunchedStep:
    parts: list[SequenceStep] = field(default_factory=list)  # one for each sequence of the plan
    batches: list[_WeightsBatch] = field(default_factory=list)


class ModelRunner:
    """Does the computing of one rank. It owns the pool, the weights and a copy of each sequence.

    Launched steps wait in one queue, and each call of `step` launches one and collects the oldest:

        one stage, on a CPU    launch N, collect N
        one stage, on a GPU    collect N - 1, launch N       the scheduler plans while N runs
        pp_size stages         launch N, collect N - pp_size + 1

    Ranks wait for each other inside `launch`, so all must make the same calls in the same order.
    That is why a step may be empty: it moves the queue on, or serves other data-parallel groups.
    """

    def __init__(
        self,
        config: EngineConfig,
        convert_vocabulary: ConvertVocabulary | None = None,
    ) -> None:
        options = config.options
        sizes = config.parallel_sizes
        self.config = config
        gpus_per_host = config.num_local_ranks if options.device == "cuda" else 0
        self.mesh = make_mesh(pp=sizes.pp, dp=sizes.dp, tp=sizes.tp, gpus_per_host=gpus_per_host)
        self.stage = config.stages[sizes.coordinates_of(self.mesh.rank).stage]
        num_threads = options.threads or num_cores()
        self.ops = load_backend(config.backend, num_threads, options.device, config.matmul_dtype)
        self._overlaps_steps = self.ops.defers_results and sizes.pp == 1  # stages have several in flight already
        # If a graph holds the groups' exchanges, all the groups must replay the same graph.
        self._groups_pad_alike = self.ops.captures_collectives and sizes.dp > 1

        if not options.max_total_tokens:
            warn_if_gpu_is_taken(self.ops.device)
        free_bytes = free_memory(self.ops.device, config.num_local_ranks)
        self.page_size = config.page_size
        self.num_pages = min(self.mesh.gather_from_all(config.num_pool_pages(free_bytes)))
        self.context_length = min(config.context_length, self.num_pages * self.page_size)
        self._keeps_ends = config.layout.is_large and not options.disable_radix_cache
        held = config.layout.bytes_of(self.stage, self.mesh.tp.rank)
        make_pool = partial(PagePool, config.layout, self.num_pages, self.ops, held)
        self.pool = refuse_if_no_room("allocating the pool", self.ops.device, make_pool)

        self.max_drafts = config.max_drafts
        self.max_decode_rows = config.max_decode_rows
        # Each draft takes a placeholder, and each verified row takes two: its sample and a flag.
        max_placeholders = options.max_running_requests * self.max_drafts + 2 * self.max_decode_rows
        vocab_size = config.model.vocab_size
        self._sampled = SampledTokens(
            vocab_size,
            max_placeholders,
            self.ops.device,
            on_device=self.ops.defers_results,
        )
        self.grammars = GrammarCompiler(config.checkpoints["target"], convert_vocabulary)
        self.sampler = Sampler(self.ops, self.grammars, self._sampled, vocab_size)
        fields = self.pool.fields_of("target")
        self._verifier = Verifier(self.sampler, fields, config.model.routed_experts)
        self._pipeline: PipelineStage | None = None
        if sizes.pp > 1:
            self._pipeline = PipelineStage(config, StageRing(self.mesh.pp, self.ops.device), self.pool)

        self.weights = WeightSets(
            config,
            mesh=self.mesh,
            stage=self.stage,
            ops=self.ops,
            pool=self.pool,
            sampler=self.sampler,
            context_length=self.context_length,
            max_decode_rows=self.max_decode_rows,
        )
        self._check_ranks_agree()
        self._sequences = RunnerSequences()
        self._launched = self._empty_queue()

    @property
    def newest(self) -> WeightSet:
        return self.weights[self.weights.newest_id]

    @property
    def first_fingerprint(self) -> Fingerprint:
        return self.weights.first_fingerprint

    @property
    def scheduler_config(self) -> SchedulerConfig:
        config = self.config
        drafter_class = find_drafter(config.speculative_algorithm)
        context_limits = ContextLimits(config.longest_context_run, self.max_decode_rows)
        return SchedulerConfig(
            num_pages=self.num_pages,
            page_size=self.page_size,
            chunk_size=config.chunk_size,
            preemption_threshold=config.preemption_threshold,
            max_running=config.options.max_running_requests,
            fixed_draft_depth=config.fixed_draft_depth,
            draft_block_size=config.max_drafts if config.draft_block_size else None,
            prefix_caching=not config.options.disable_radix_cache,
            keeps_ends=self._keeps_ends,
            num_stages=len(config.stages),
            overlaps_steps=self._overlaps_steps,
            num_drafter_slots=drafter_class.num_slots if drafter_class else None,
            context_limits=context_limits if context_limits.longest_run else None,
        )

    def step(self, plan: StepPlan) -> StepOutput:
        """Launches the plan's step, and returns the output of the oldest step in flight."""
        use_device(self.ops.device)
        if self._overlaps_steps:
            # The new step's positions depend on how many drafts the old one has accepted.
            oldest = self._launched.popleft()
            results = self.collect(oldest)
            self.launch(plan)
        else:
            self.launch(plan)
            oldest = self._launched.popleft()
            results = self.collect(oldest)
        groups_are_busy = self.mesh.dp.size > 1 and any(each.batches for each in (oldest, *self._launched))
        return StepOutput(results, groups_are_busy)

    def run_to_end(self, plan: StepPlan) -> list[StepResult]:
        """Runs one step all the way, with empty steps behind it, and returns its results."""
        output = self.step(plan)
        for _ in range(len(self._launched)):
            output = self.step(StepPlan())
        return output.results

    def reset(self) -> None:
        """Forgets every sequence, and the steps in flight. No other rank may be waiting for those."""
        self._sampled.wait()
        self._sequences = RunnerSequences()
        self._launched = self._empty_queue()

    def launch(self, plan: StepPlan) -> None:
        """Queues the plan's step, and gives the device its work: draft, verify, commit."""
        step = self._prepare(plan)
        self._launched.append(step)
        if self._pipeline and not self.stage.is_last:
            for batch in step.batches:
                self._pad_passes(batch, batch.bounds.num_rows)
                self._pipeline.run_early_stage(batch.weights, batch.parts)
            return

        for batch in step.batches:
            self._draft(batch)

        # With one stage this is the same step. Otherwise it has just come through the other stages.
        oldest = self._launched[0]
        for batch in oldest.batches:
            weights = batch.weights
            self._pad_passes(batch, batch.bounds.num_rows)
            if not batch.parts:
                self._forward_idle(weights)
                continue
            rows = rows_with_drafts(batch.parts)
            hidden = self._forward(batch, rows)
            weights.draft_state.observe(rows)
            batch.verification = self._verifier.launch(weights.model, batch.parts, hidden)
            weights.draft_state.commit(batch.parts, batch.verification.samples, hidden)
            copy_prompt_ends(self.pool, batch.parts, weights.draft_state)

    def collect(self, step: LaunchedStep) -> list[StepResult]:
        """Waits for a step that has left the queue, and returns its results in the plan's order.

        The results' pages have then been written on every rank, so a copy of them may start at once.
        """
        if not self.stage.is_last:
            return []
        if step.batches:
            self._sampled.wait()
        for batch in step.batches:
            if batch.verification:
                for part in self._verifier.read(batch.parts, batch.verification):
                    batch.weights.draft_state.rewind(part)
        for part in step.parts:
            part.append_result()
        if self._keeps_ends:
            for batch in step.batches:
                take_back_answers(batch.parts, batch.weights.draft_state, self.page_size)
        if step.parts:
            self.mesh.tp.barrier()  # the other ranks write draft state after their last sum of shards
        return [part.result for part in step.parts]

    def _prepare(self, plan: StepPlan) -> LaunchedStep:
        """Applies the plan, makes its copies of pages, and sorts its sequences by their weights."""
        if self._pipeline:
            self._pipeline.ring.wait_for_sends()
        self._sampled.clear()
        parts = self._sequences.begin_step(plan)
        if self.pool.prefaulter and plan.page_edits:
            self.pool.prefaulter.on_used(max(max(edit.values) for edit in plan.page_edits))
        parts_by_weights: dict[bytes, list[SequenceStep]] = {}
        for part in parts:
            if part.copy_from is not None:
                page = part.seq.pages[part.start // self.page_size]
                self.pool.copy(part.copy_from, page)
            if part.start < part.stop:
                weights_id = part.seq.weights_id or self.weights.newest_id
                parts_by_weights.setdefault(weights_id, []).append(part)
        own_bounds = {id: self._bounds_of(own) for id, own in parts_by_weights.items()}
        step = LaunchedStep(parts)
        for id, bounds in agree_on_batches(self.mesh.dp, own_bounds, self.weights).items():
            step.batches.append(_WeightsBatch(self.weights[id], parts_by_weights.get(id, []), bounds))
        return step

    def _bounds_of(self, parts: list[SequenceStep]) -> BatchBounds:
        depths = [part.num_drafts for part in parts]
        if not self._groups_pad_alike:
            return BatchBounds(depth=max(depths))
        stops = [part.stop + part.num_drafts + len(part.drafts) for part in parts]  # the context's drafts are known
        return BatchBounds(
            depth=max(depths),
            num_drafting=len(depths) - depths.count(0),
            num_rows=sum(stops) - sum([part.start for part in parts]),
            context=max(stops),
        )

    def _pad_passes(self, batch: _WeightsBatch, num_rows: int) -> None:
        if self._groups_pad_alike:
            batch.weights.batch_runner.pad_passes_to(num_rows, batch.bounds.context)

    def _draft(self, batch: _WeightsBatch) -> None:
        """Gives each part its drafts, and sends them to the first stage if that is another rank."""
        drafter = batch.weights.drafter
        if drafter and batch.bounds.depth:
            self._pad_passes(batch, batch.bounds.num_drafting)
            drafting = [part for part in batch.parts if part.num_drafts]
            drafting.sort(key=lambda part: part.num_drafts, reverse=True)
            own_deepest = 0
            if drafting:
                own_deepest = drafting[0].num_drafts
                for part, drafts in zip(drafting, drafter.draft(drafting), strict=True):
                    part.drafts = drafts
            if any(part.seq.params and part.seq.params.grammar for part in drafting):
                self._sampled.send_to_host()  # so that the grammars' masks are made while the model runs
            drafter.run_idle_passes(own_deepest, batch.bounds.depth)
        if self._pipeline and batch.parts:
            for part in batch.parts:
                part.drafts = self._sampled.to_host(part.drafts)
            self._pipeline.ring.send(batch.parts, activations=None)

    def _forward(self, batch: _WeightsBatch, rows: BatchRows) -> Tensor:
        """Runs the target model, or its last stage, and returns the final hidden states."""
        if self._pipeline:
            return self._pipeline.run_last_stage(batch.weights, batch.parts, rows)
        return batch.weights.batch_runner.run(batch.weights.model.forward, rows)

    def _forward_idle(self, weights: WeightSet) -> None:
        """Takes the place of `_forward` when only other data-parallel groups have rows."""
        if self._pipeline:
            self._pipeline.run_idle_stage(weights)
        else:
            weights.batch_runner.run_idle(weights.model.forward, weights.model.run_idle_pass)

    def _empty_queue(self) -> deque[LaunchedStep]:
        """Starts the queue with empty steps, so that every call of `step` has one to collect."""
        num_between_calls = self.scheduler_config.num_steps_in_flight - 1
        return deque(LaunchedStep() for _ in range(num_between_calls))

    def _check_ranks_agree(self) -> None:
        config = self.config
        drafting = [config.speculative_algorithm, self.max_drafts, config.longest_context_run]
        limits = [self.context_length, config.chunk_size, config.options.max_running_requests]
        summary = json_digest([self.first_fingerprint, drafting, limits])
        if len(set(self.mesh.gather_from_all(summary))) > 1:
            raise InputError("the ranks of this worker were started with different models or flags")
