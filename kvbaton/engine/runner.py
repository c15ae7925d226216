"""Owns the weights and the pool, and runs one step: draft, verify, commit."""

import logging
from collections import deque
from functools import partial
from itertools import chain
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kvbaton.engine.batch import Batch, BatchRunner, SequenceRows
from kvbaton.engine.cache.pool import DeviceMemory, PagePool
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.device import SampledTokens, upload
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.lockstep import agree_on_passes
from kvbaton.engine.distributed.mesh import make_mesh
from kvbaton.engine.distributed.pipeline import Handed, StageRing
from kvbaton.engine.fingerprint import Fingerprint, LoadedDigests, json_digest, make_fingerprint, root_key
from kvbaton.engine.grammar import ConvertVocabulary, GrammarMatchers
from kvbaton.engine.hardware import free_host_memory, num_cores
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.family import Activations, Model
from kvbaton.engine.models.loader import WeightLoader, weights_digest
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.sampling import Sampler
from kvbaton.engine.scheduler import SchedulerConfig
from kvbaton.engine.sequence import SamplingParams
from kvbaton.engine.speculative.drafters import Drafter, MtpDrafter, NgramDrafter, StandaloneDrafter
from kvbaton.engine.speculative.tuner import MAX_AUTO_DEPTH
from kvbaton.engine.step import ScheduledSequence, StepResult
from kvbaton.engine.verifier import Verifier
from kvbaton.engine.weights import KeepNothing, LoadedModel, Weights, return_freed_memory
from kvbaton.kernels import load_backend
from kvbaton.kernels.ops import DeviceOps, Ops
from kvbaton.rounding import cdiv

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.8  # of free memory, for new weights. Loading and steps need some too


class _WeightsBatch(NamedTuple):
    """A step's sequences that run on one set of weights. There may be none, if another group has some."""

    weights: Weights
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
        self.mesh = make_mesh(**config.degrees._asdict())
        self.stage = config.stages[config.degrees.place_of(self.mesh.rank).stage]
        self.ops = load_backend(config.backend, options.threads or num_cores(), options.device, config.product_dtype)
        self.page_size = config.page_size
        self.num_pages = min(self.mesh.gather_from_all(config.num_pool_pages(self.free_memory())))
        self.context_length = min(config.context_length, self.num_pages * self.page_size)
        self.pool = PagePool(config.layout, self.num_pages, self.ops, config.layout.bytes_of(self.stage))

        self.max_drafts = MAX_AUTO_DEPTH if config.fixed_draft_depth is None else config.fixed_draft_depth
        self._dense_contexts = [checkpoint.config.dense_context for checkpoint in config.checkpoints.values()]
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
        self.groups_are_busy = False  # then every data-parallel group must take another step, even an empty one

        self._log_notices()
        owners = list(config.checkpoints) if self.stage.is_last else ["target"]
        loaded = {owner: self.load(config.checkpoints[owner], owner) for owner in owners}
        self.draft_model = loaded["draft"].model if "draft" in loaded else None
        digests = {owner: self._gather_digests(loaded.get(owner)) for owner in config.checkpoints}
        self.first_fingerprint = make_fingerprint(config, self.ops.numerics, digests)
        self.weights: dict[bytes, Weights] = {}  # by root key, oldest first
        self.add_weights(loaded["target"].model, digests["target"].weights)
        self._check_ranks_agree()

    @property
    def newest(self) -> Weights:
        return next(reversed(self.weights.values()))

    @property
    def scheduler_config(self) -> SchedulerConfig:
        options = self.config.options
        return SchedulerConfig(
            num_pages=self.num_pages,
            page_size=self.page_size,
            chunk_size=options.chunked_prefill_size,
            max_running=options.max_running_requests,
            fixed_draft_depth=self.config.fixed_draft_depth,
            prefix_caching=not options.disable_radix_cache,
            num_stages=len(self.config.stages),
        )

    def free_memory(self) -> int:
        if self.config.options.device == "cuda":
            return torch.cuda.mem_get_info()[0]
        return free_host_memory() // self.config.num_local_ranks

    def _log_notices(self) -> None:
        for owner, checkpoint in self.config.checkpoints.items():
            for notice in checkpoint.config.notices if self.mesh.rank == 0 else ():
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
        ops = cast(Ops, KeepNothing()) if only_read else self.ops
        make_loader = partial(WeightLoader, checkpoint, ops, config.dtype, config.options.quantization)
        if owner == "target":
            loader = make_loader(TensorParallelGroup(self.mesh.tp, config.num_shards), self.stage, self.mesh.dp)
        else:  # every rank of the last stage has all of a draft model
            loader = make_loader(TensorParallelGroup())
        rotary = RotaryTables(config.context_length, self.context_length, ops.device)
        model = checkpoint.config.build(loader, self.pool.fields_of(owner), rotary)
        return LoadedModel(model, json_digest(rotary.frequencies), loader.read_digests)

    def fingerprint_with(self, weights_digest: str) -> Fingerprint:
        return self.first_fingerprint | {"weights": weights_digest}

    def add_weights(self, model: Model, weights_digest: str) -> None:
        """Weights that it already has are kept as they are, since a step may be using them."""
        options, max_sequences = self.config.options, self.config.options.max_running_requests
        batch_runner = BatchRunner(
            self.ops,
            self.sampled,
            max_rows=options.chunked_prefill_size + max_sequences * (self.max_drafts + 1),
            max_sequences=max_sequences,
            context_length=self.context_length,
            page_size=self.page_size,
            extra_columns=self.config.batch_columns,
            smallest_context=min(filter(None, self._dense_contexts), default=self.context_length),
            # A CUDA graph records torch's sums of shards, but no exchange between groups, whose size follows the
            # routing. For the CPU's recorder it is the other way round.
            recording=(self.mesh.dp.size if self.sampled.on_device else self.config.num_shards) == 1,
        )
        fingerprint = self.fingerprint_with(weights_digest)
        weights = Weights(fingerprint, model, batch_runner, self._make_drafter(model, batch_runner))
        self.weights.setdefault(root_key(fingerprint), weights)

    def drop_weights(self, key: bytes) -> None:
        """No step may be using them."""
        del self.weights[key]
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
        limits = [self.context_length, options.chunked_prefill_size, options.max_running_requests]
        summary = json_digest([self.first_fingerprint, drafting, limits])
        if len(set(self.mesh.gather_from_all(summary))) > 1:
            raise ValueError("the ranks of this worker were started with different models or flags")

    def warm_up(self) -> None:
        """Compile or load every kernel now, so that no request waits for one. Overwrites page 0."""
        sparse_length = max(*self._dense_contexts, 1) + 1  # so that any indexer runs
        length = min(self.context_length, sparse_length + self.max_drafts)
        num_drafts = min(self.max_drafts, length - 2)
        num_tokens = length - num_drafts
        seq = ScheduledSequence(
            id="",
            tokens=[0] * num_tokens,
            pages=[0] * cdiv(length, self.page_size),
            start=num_tokens - 1,
            stop=num_tokens,
            samples=True,
            num_drafts=num_drafts,
            prompt_length=num_tokens,
            params=SamplingParams(),
        )
        results = self.step([seq])
        for _ in self.config.stages[1:]:
            results = self.step([])
        for result in results:
            # As a step does when its batch has prompt rows too, and when it reports logprobs.
            hidden = self.ops.read(result.hidden[:, None], upload([0], self.ops.device))
            self.ops.log_softmax(self.newest.model.logits(hidden))
        if isinstance(self.pool.memory, DeviceMemory):
            self.pool.memory.checksums([0])

    def step(self, sequences: list[ScheduledSequence]) -> list[StepResult]:
        """Begins a step, and finishes the oldest one. With one stage, that is the same step.

        With more, it is the one of `pp_size - 1` calls ago, so empty steps push the last ones through. Only the last
        stage returns results. Their pages are then written on every rank, so a copy may start at once.
        """
        self._forget_all_but([seq for step in self._pipeline for seq in step.sequences] + sequences)
        self._ring.begin_step()
        self.sampled.clear()
        for seq in sequences:
            if seq.copy_from is not None:
                self.pool.data[seq.pages[seq.start // self.page_size]] = self.pool.data[seq.copy_from]
        if not self.stage.is_last:
            for weights, own, _ in self._by_weights(sequences):
                self._run_early_stage(weights, own)
            return []

        self._pipeline.append(_Step(sequences, [self._begin(*each) for each in self._by_weights(sequences)]))
        self.groups_are_busy = self.mesh.dp.size > 1 and any(step.batches for step in self._pipeline)
        oldest = self._pipeline.popleft()
        results = {
            id(seq): result
            for batch in oldest.batches
            for seq, result in zip(batch.sequences, self._finish(batch), strict=True)
        }
        if results:
            self.mesh.tp.barrier()  # the others write the MTP rows and the carries after their last sum
        return [results[id(seq)] for seq in oldest.sequences]

    def _forget_all_but(self, sequences: list[ScheduledSequence]) -> None:
        self.grammars.keep_only({seq.id for seq in sequences})
        self.sampler.keep_only(sequences)
        self._ngram_drafter.keep_only(sequences)

    def _by_weights(self, sequences: list[ScheduledSequence]) -> list[tuple[Weights, list[ScheduledSequence], int]]:
        """With the number of passes that the MTP layer makes in the group that drafts deepest."""
        by_key: dict[bytes, list[ScheduledSequence]] = {}
        for seq in sequences:
            by_key.setdefault(seq.root_key or root_key(self.newest.fingerprint), []).append(seq)
        uses_mtp = self.config.speculative_algorithm == "mtp"
        wanted = {key: max(seq.num_drafts for seq in own) if uses_mtp else 0 for key, own in by_key.items()}
        agreed = agree_on_passes(self.mesh.dp, wanted, self.weights)
        return [(self.weights[key], by_key.get(key, []), num_passes) for key, num_passes in agreed.items()]

    def _begin(self, weights: Weights, sequences: list[ScheduledSequence], num_mtp_passes: int) -> _WeightsBatch:
        drafts = self._draft(weights.drafter, sequences)
        if mtp := weights.model.mtp:
            for _ in range(max((seq.num_drafts for seq in sequences), default=0), num_mtp_passes):
                mtp.serve_other_groups()
        if sequences and not self.stage.is_first:
            drafts = [self.sampled.to_host(run) for run in drafts]
            self._ring.send(sequences, Handed(drafts))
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

    def _run_early_stage(self, weights: Weights, sequences: list[ScheduledSequence]) -> None:
        model = weights.model
        if not sequences:
            return model.serve_other_groups()
        drafts, received = self._ring.receive(sequences)
        experts = [received.experts] if received and received.experts is not None else []
        batch = weights.batch_runner.lay_out(_WeightsBatch(weights, sequences, drafts).rows)
        if self.config.options.enable_return_routed_experts:
            batch = batch._replace(experts_to_pass_on=experts)
        activations = model.forward_layers(received or Activations(model.embed(batch)), batch)
        activations = activations._replace(experts=torch.cat(experts, 1) if experts else None)
        self._ring.send(sequences, Handed(drafts, activations))

    def _finish(self, begun: _WeightsBatch) -> list[StepResult]:
        model, batch_runner, rows = begun.weights.model, begun.weights.batch_runner, begun.rows
        if not rows:
            model.serve_other_groups()
            return []
        if self.stage.is_first:
            hidden = batch_runner.run(model.forward, rows)
        else:
            hidden = self._run_last_stage(model, batch_runner.lay_out(rows), begun.sequences)
        if self.draft_model:  # its fields are in the same pages, so it must see every row too
            batch_runner.run(self.draft_model.forward, rows)
        return self._verifier(model, begun.sequences, begun.drafts, hidden)

    def _run_last_stage(self, model: Model, batch: Batch, sequences: list[ScheduledSequence]) -> Tensor:
        received = self._ring.receive(sequences).activations
        if received and received.experts is not None:
            fields, width = self.pool.fields_of("target"), received.experts.shape[1]
            columns = self.config.model.routed_experts.first_columns(fields, width)
            self.ops.write(columns, batch.slots, received.experts.view(columns.dtype))
        return model.forward(batch, received)
