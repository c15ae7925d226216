"""Owns the weights and the pool, and runs one step: draft, verify, commit."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple, cast

import torch

from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.checkpoint.checkpoint import Checkpoint
from kvbaton.engine.checkpoint.loader import WeightLoader, weights_digest
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.lockstep import agree_on_passes
from kvbaton.engine.distributed.mesh import make_mesh
from kvbaton.engine.distributed.pipeline import IntermediateTensors, StageRing
from kvbaton.engine.distributed.recorded_stage import RecordedStage
from kvbaton.engine.fingerprint import Fingerprint, LoadedDigests, json_digest, make_fingerprint, weights_id
from kvbaton.engine.hardware import free_host_memory, num_cores
from kvbaton.engine.models.family import Activations, Model
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.runner.batch import BatchRunner, SequenceRows
from kvbaton.engine.runner.device import SampledTokens, use_device
from kvbaton.engine.runner.lookahead import Lookahead
from kvbaton.engine.runner.warm_up import warm_up
from kvbaton.engine.runner.weight_sets import KeepNothing, LoadedModel, WeightSet, return_freed_memory
from kvbaton.engine.sampling.grammar import ConvertVocabulary, GrammarMatchers
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.engine.scheduler.scheduler import SchedulerConfig
from kvbaton.engine.scheduler.step import ScheduledSequence, StepResult
from kvbaton.engine.scheduler.tuner import MAX_AUTO_DEPTH
from kvbaton.engine.speculative.drafters import Drafter, MtpDrafter, NgramDrafter, StandaloneDrafter
from kvbaton.engine.speculative.verifier import Verifier
from kvbaton.kernels import load_backend
from kvbaton.kernels.ops import DeviceOps, Ops
from kvbaton.refusals import InputError

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.8  # of free memory, for new weights. Loading and steps need some too


class _WeightsBatch(NamedTuple):
    """A step's sequences that run on one set of weights. There may be none, if another group has some."""

    weights: WeightSet
    sequences: list[ScheduledSequence]
    drafts: list[list[int]]

    @property
    def rows(self) -> list[SequenceRows]:
        pairs = zip(self.sequences, self.drafts, strict=True)
        return [SequenceRows(seq.tokens[seq.start : seq.stop] + drafts, seq.start, seq.pages) for seq, drafts in pairs]


class _Step(NamedTuple):
    sequences: list[ScheduledSequence]
    batches: list[_WeightsBatch]


class ModelRunner:
    """The part of a worker that computes. Between steps it keeps only the pages, and caches that it can rebuild.

    With several ranks, each has a runner, and all those of a group are given the same steps. Around an update it has
    two sets of weights. They share the pool, in which their pages have different keys.
    """

    def __init__(self, config: EngineConfig, convert_vocabulary: ConvertVocabulary = dict) -> None:
        options = config.options
        self.config = config
        self.mesh = make_mesh(**config.parallel_sizes._asdict())
        self.stage = config.stages[config.parallel_sizes.place_of(self.mesh.rank).stage]
        self.ops = load_backend(config.backend, options.threads or num_cores(), options.device, config.product_dtype)
        self.page_size = config.page_size
        self.num_pages = min(self.mesh.gather_from_all(config.num_pool_pages(self.free_memory())))
        self.context_length = min(config.context_length, self.num_pages * self.page_size)
        self.pool = PagePool(config.layout, self.num_pages, self.ops, config.layout.bytes_of(self.stage))

        self.max_drafts = MAX_AUTO_DEPTH if config.fixed_draft_depth is None else config.fixed_draft_depth
        self.max_decode_rows = options.max_running_requests * (self.max_drafts + 1)
        self.dense_contexts = [checkpoint.config.dense_context for checkpoint in config.checkpoints.values()]
        max_samples = options.max_running_requests * (3 * self.max_drafts + 2)  # drafts, each row's sample and flag
        on_device = isinstance(self.ops, DeviceOps)
        self.sampled = SampledTokens(config.model.vocab_size, max_samples, self.ops.device, on_device)
        self.grammars = GrammarMatchers(config.checkpoints["target"], convert_vocabulary)
        self.sampler = Sampler(self.ops, self.grammars, self.sampled, config.model.vocab_size)
        fields, routed_experts = self.pool.fields_of("target"), config.model.routed_experts
        self._verifier = Verifier(self.sampler, self.sampled, self.grammars, fields, routed_experts)
        self._ngram_drafter = NgramDrafter()
        self._ring = StageRing(self.mesh.pp, self.ops.device)
        self._pipeline = deque(_Step([], []) for _ in config.stages[1:])  # begun, and on the earlier stages
        self._lookahead = Lookahead()
        self._running: Callable[[], list[StepResult]] = list  # with overlapping steps: waits for the one on the device
        self.groups_are_busy = False  # then every data-parallel group must take another step, even an empty one

        self._log_notices()
        owners = list(config.checkpoints) if self.stage.is_last else ["target"]
        loaded = {owner: self.load(config.checkpoints[owner], owner) for owner in owners}
        self.draft_model = loaded["draft"].model if "draft" in loaded else None
        digests = {owner: self._gather_digests(loaded.get(owner)) for owner in config.checkpoints}
        self.first_fingerprint = make_fingerprint(config, self.ops.numerics, digests)
        self.weights: dict[bytes, WeightSet] = {}  # by root key, oldest first
        self.add_weights(loaded["target"].model, digests["target"].weights)
        self._check_ranks_agree()

    @property
    def newest(self) -> WeightSet:
        return next(reversed(self.weights.values()))

    @property
    def scheduler_config(self) -> SchedulerConfig:
        options = self.config.options
        return SchedulerConfig(
            num_pages=self.num_pages,
            page_size=self.page_size,
            chunk_size=self.config.chunk_size,
            max_running=options.max_running_requests,
            fixed_draft_depth=self.config.fixed_draft_depth,
            prefix_caching=not options.disable_radix_cache,
            num_stages=len(self.config.stages),
            overlaps_steps=self.config.overlaps_steps,
        )

    def free_memory(self) -> int:
        if self.config.options.device == "cuda":
            return torch.cuda.mem_get_info(self.ops.device)[0]
        return free_host_memory() // self.config.num_local_ranks

    def _log_notices(self) -> None:
        for owner, checkpoint in self.config.checkpoints.items():
            for notice in (*checkpoint.config.notices, *checkpoint.file_notices) if self.mesh.rank == 0 else ():
                log.warning("%s model: %s", owner, notice)

    def _gather_digests(self, loaded: LoadedModel | None) -> LoadedDigests:
        """Of what all the ranks have read. Rank 0 has part of every model."""
        by_rank = self.mesh.gather_from_all((loaded.rope_digest, loaded.read_digests) if loaded else ("", []))
        ropes, reads = zip(*by_rank, strict=True)
        return LoadedDigests(ropes[0], weights_digest(list(chain(*reads))))

    def has_room_for(self, checkpoint: Checkpoint, num_kept: int) -> bool:
        """Once all but that many of the present sets of weights have been dropped."""
        config = self.config
        needed = config.bytes_of(checkpoint, self.stage)
        freed = max(0, len(self.weights) - num_kept) * config.bytes_of(config.checkpoints["target"], self.stage)
        untouched = self.pool.data.nbytes if self.pool.data.is_cpu and num_kept else 0  # at most; it looks free
        return needed + untouched <= freed + _USABLE_SHARE * self.free_memory()

    def load(self, checkpoint: Checkpoint, owner: str = "target", only_read: bool = False) -> LoadedModel:
        """It needs no other rank, so steps may run meanwhile. With `only_read`, only the digests are of any use."""
        config = self.config
        use_device(self.ops.device)
        ops = cast(Ops, KeepNothing()) if only_read else self.ops
        make_loader = partial(WeightLoader, checkpoint, ops, config.dtype, config.options.quantization)
        if owner == "target":
            group = TensorParallelGroup(self.mesh.tp, config.num_shards, ops if isinstance(ops, DeviceOps) else None)
            loader = make_loader(group, self.stage, self.mesh.dp)
        else:  # every rank of the last stage has all of a draft model
            loader = make_loader(TensorParallelGroup())
        rotary = RotaryTables(config.context_length, self.context_length, ops.device)
        model = checkpoint.config.build(loader, self.pool.fields_of(owner), rotary)
        return LoadedModel(model, json_digest(rotary.frequencies), loader.read_digests)

    def fingerprint_with(self, weights_digest: str) -> Fingerprint:
        return self.first_fingerprint | {"weights": weights_digest}

    def add_weights(self, model: Model, weights_digest: str) -> None:
        """Weights that it already has are kept as they are, since a step may be using them."""
        fingerprint = self.fingerprint_with(weights_digest)
        if weights_id(fingerprint) in self.weights:
            return
        use_device(self.ops.device)
        max_sequences = self.config.options.max_running_requests
        max_rows = self.config.chunk_size + self.max_decode_rows
        batch_runner = BatchRunner(
            self.ops,
            self.sampled,
            max_rows=max_rows,
            max_recorded_rows=self.max_decode_rows if self.sampled.on_device else max_rows,
            max_sequences=max_sequences,
            context_length=self.context_length,
            page_size=self.page_size,
            extra_columns=self.config.batch_columns,
            smallest_context=min(filter(None, self.dense_contexts), default=self.context_length),
            # A CUDA graph records torch's sums of shards, but no exchange between groups, whose size follows the
            # routing. For the CPU's recorder it is the other way round.
            recording=(self.mesh.dp.size if self.sampled.on_device else self.config.num_shards) == 1,
        )
        # Routed experts pass from stage to stage in tensors that grow with each layer.
        records_stage = self.sampled.on_device and not self.config.options.enable_return_routed_experts
        stage = RecordedStage(model, batch_runner, self.stage) if records_stage and self.mesh.pp.size > 1 else None
        weights = WeightSet(fingerprint, model, batch_runner, self._make_drafter(model, batch_runner), stage)
        self.weights[weights_id(fingerprint)] = weights

    def drop_weights(self, key: bytes) -> None:
        """No step may be using them."""
        self.weights.pop(key).batch_runner.close()
        return_freed_memory()

    def _make_drafter(self, model: Model, batch_runner: BatchRunner) -> Drafter:
        match self.config.speculative_algorithm if self.stage.is_last else "none":
            case "mtp":
                max_sequences = self.config.options.max_running_requests
                return MtpDrafter(model, batch_runner, self.sampler, max_sequences, self.page_size)
            case "standalone":
                assert self.draft_model is not None
                return StandaloneDrafter(self.draft_model, batch_runner, self.sampler)
            case _:  # with "none" it is never asked
                return self._ngram_drafter

    def _check_ranks_agree(self) -> None:
        options = self.config.options
        drafting = [self.config.speculative_algorithm, self.max_drafts]
        limits = [self.context_length, self.config.chunk_size, options.max_running_requests]
        summary = json_digest([self.first_fingerprint, drafting, limits])
        if len(set(self.mesh.gather_from_all(summary))) > 1:
            raise InputError("the ranks of this worker were started with different models or flags")

    def warm_up(self) -> None:
        warm_up(self)

    def step(self, sequences: list[ScheduledSequence]) -> list[StepResult]:
        """Begins a step, and finishes the oldest one. On a CPU with one stage, that is the same step.

        With overlapping steps it is the one of the call before, and with stages of `pp_size - 1` calls ago. So empty
        steps push the last ones through. Only the last stage returns results. Their pages are then written on every
        rank, so a copy may start at once.
        """
        use_device(self.ops.device)
        if self.config.overlaps_steps:
            results = self._lookahead.take_in(self._running())
            self._running = self._launch(self._lookahead.complete(sequences))
        else:
            results = self._launch(sequences)()
        if results:
            self.mesh.tp.barrier()  # the others write the MTP rows and the carries after their last sum
        return results

    def finish_steps(self) -> list[StepResult]:
        """The results of all those that have begun."""
        return [result for _ in range(self.scheduler_config.num_steps_in_flight - 1) for result in self.step([])]

    def _launch(self, sequences: list[ScheduledSequence]) -> Callable[[], list[StepResult]]:
        """Gives the device all its work. Returns what waits for that, and gives the results."""
        self._forget_all_but([seq for step in self._pipeline for seq in step.sequences] + sequences)
        self._ring.begin_step()
        self.sampled.clear()
        for seq in sequences:
            if seq.copy_from is not None:
                self.pool.data[seq.pages[seq.start // self.page_size]] = self.pool.data[seq.copy_from]
        if not self.stage.is_last:
            for weights, own, _ in self._by_weights(sequences):
                self._run_early_stage(weights, own)
            return list

        self._pipeline.append(_Step(sequences, [self._begin(*each) for each in self._by_weights(sequences)]))
        self.groups_are_busy = self.mesh.dp.size > 1 and any(step.batches for step in self._pipeline)
        oldest = self._pipeline.popleft()
        readers = [self._verify(batch) for batch in oldest.batches]

        def wait() -> list[StepResult]:
            if readers:
                self.sampled.wait()
            results = {
                id(seq): result
                for batch, read in zip(oldest.batches, readers, strict=True)
                for seq, result in zip(batch.sequences, read(), strict=True)
            }
            return [results[id(seq)] for seq in oldest.sequences]

        return wait

    def _forget_all_but(self, sequences: list[ScheduledSequence]) -> None:
        self.grammars.keep_only({seq.id for seq in sequences})
        self.sampler.keep_only(sequences)
        self._ngram_drafter.keep_only(sequences)

    def _by_weights(self, sequences: list[ScheduledSequence]) -> list[tuple[WeightSet, list[ScheduledSequence], int]]:
        """With the number of passes that the MTP layer makes in the group that drafts deepest."""
        by_key: dict[bytes, list[ScheduledSequence]] = {}
        for seq in sequences:
            by_key.setdefault(seq.weights_id or next(reversed(self.weights)), []).append(seq)
        uses_mtp = self.config.speculative_algorithm == "mtp"
        wanted = {key: max(seq.num_drafts for seq in own) if uses_mtp else 0 for key, own in by_key.items()}
        agreed = agree_on_passes(self.mesh.dp, wanted, self.weights)
        return [(self.weights[key], by_key.get(key, []), num_passes) for key, num_passes in agreed.items()]

    def _begin(self, weights: WeightSet, sequences: list[ScheduledSequence], num_mtp_passes: int) -> _WeightsBatch:
        drafts = self._draft(weights.drafter, sequences)
        if any(seq.num_drafts and seq.params and seq.params.grammar for seq in sequences):
            self.sampled.send_to_host()  # so that their masks are made while the model runs
        if mtp := weights.model.mtp:
            for _ in range(max((seq.num_drafts for seq in sequences), default=0), num_mtp_passes):
                mtp.run_idle_pass()
        if sequences and not self.stage.is_first:
            drafts = [self.sampled.to_host(run) for run in drafts]
            self._ring.send(sequences, IntermediateTensors(drafts))
        return _WeightsBatch(weights, sequences, drafts)

    def _draft(self, drafter: Drafter, sequences: list[ScheduledSequence]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in sequences]
        drafting = [index for index, seq in enumerate(sequences) if seq.num_drafts]
        drafting.sort(key=lambda index: -sequences[index].num_drafts)
        if drafting:
            runs = drafter.draft([sequences[index] for index in drafting])
            for index, run in zip(drafting, runs, strict=True):
                drafts[index] = run
        return drafts

    def _run_early_stage(self, weights: WeightSet, sequences: list[ScheduledSequence]) -> None:
        if not sequences:
            return weights.model.run_idle_pass()
        drafts, received = self._ring.receive(sequences)
        activations = self._run_stage(weights, _WeightsBatch(weights, sequences, drafts).rows, received)
        self._ring.send(sequences, IntermediateTensors(drafts, activations))

    def _verify(self, begun: _WeightsBatch) -> Callable[[], list[StepResult]]:
        model, batch_runner, rows = begun.weights.model, begun.weights.batch_runner, begun.rows
        if not rows:
            model.run_idle_pass()
            return list
        if self.stage.is_first:
            hidden = batch_runner.run(model.forward, rows)
        else:
            hidden = self._run_stage(begun.weights, rows, self._ring.receive(begun.sequences).activations).hidden
        if self.draft_model:  # its fields are in the same pages, so it must see every row too
            batch_runner.run(self.draft_model.forward, rows)
        return self._verifier.launch(model, begun.sequences, begun.drafts, hidden)

    def _run_stage(self, weights: WeightSet, rows: list[SequenceRows], received: Activations | None) -> Activations:
        """One of several."""
        if weights.recorded_stage and weights.batch_runner.num_recorded_rows(rows):
            return weights.recorded_stage.run(rows, received)
        model, batch = weights.model, weights.batch_runner.lay_out(rows)
        experts = [received.experts] if received and received.experts is not None else []
        if self.stage.is_last:
            for chosen in experts:
                columns = self.config.model.routed_experts.first_columns(self.pool.fields_of("target"), chosen.shape[1])
                self.ops.write(columns, batch.slots, chosen.view(columns.dtype))
            return Activations(model.forward(batch, received))
        if self.config.options.enable_return_routed_experts:
            batch = batch._replace(experts_to_pass_on=experts)
        activations = model.forward_layers(received or Activations(model.embed(batch)), batch)
        return activations._replace(experts=torch.cat(experts, 1) if experts else None)
