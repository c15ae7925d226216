"""Owns the weights and the pool, and runs one step: draft, verify, commit."""

import logging
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kvbaton.engine.batch import BatchRunner, SequenceRows
from kvbaton.engine.cache.pool import DeviceMemory, PagePool
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.device import SampledTokens, finite_rows, upload
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.fingerprint import Fingerprint, LoadedDigests, json_digest, make_fingerprint, root_key
from kvbaton.engine.grammar import ConvertVocabulary, GrammarMatchers
from kvbaton.engine.hardware import free_host_memory, num_cores
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.family import Model
from kvbaton.engine.models.loader import WeightLoader, weights_digest
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.sampling import Sampler, SampleRow
from kvbaton.engine.scheduler import SchedulerConfig
from kvbaton.engine.sequence import SamplingParams
from kvbaton.engine.speculative.carries import carry_pages
from kvbaton.engine.speculative.drafters import Drafter, MtpDrafter, NgramDrafter, StandaloneDrafter
from kvbaton.engine.speculative.tuner import MAX_AUTO_DEPTH
from kvbaton.engine.step import NAN_LOGITS_ERROR, ScheduledSequence, StepResult
from kvbaton.engine.weights import KeepNothing, LoadedModel, Weights, return_freed_memory
from kvbaton.kernels import load_backend
from kvbaton.kernels.ops import DeviceOps, Ops
from kvbaton.rounding import cdiv

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.8  # of free memory, for new weights. Loading and steps need some too


class _Entry(NamedTuple):
    seq: ScheduledSequence
    result: StepResult
    first_row: int  # in the batch


class _Verified(NamedTuple):
    """A row for each pending token and each draft. The lists may hold placeholders."""

    logits: Tensor
    samples: list[int]
    finite: list[int]  # whether the row's logits are


class ModelRunner:
    """The part of a worker that computes. Between steps it keeps only the pages, and caches that it can rebuild.

    With several ranks, each has a runner, and all are given the same steps. Around an update it has two sets of
    weights. They share the pool, in which their pages have different keys.
    """

    def __init__(self, config: EngineConfig, rank: int = 0, convert_vocabulary: ConvertVocabulary = dict) -> None:
        options = config.options
        self.config = config
        self.group = TensorParallelGroup(rank, options.tp_size, config.num_shards)
        self.ops = load_backend(config.backend, options.threads or num_cores(), options.device, config.dtype)
        self.page_size = config.page_size
        self.num_pages = min(self.group.all_gather_ints([config.num_pool_pages(self.free_memory())]))
        self.context_length = min(config.context_length, self.num_pages * self.page_size)
        self.pool = PagePool(config.layout, self.num_pages, self.ops)

        self.max_drafts = MAX_AUTO_DEPTH if config.fixed_draft_depth is None else config.fixed_draft_depth
        self._dense_contexts = [checkpoint.config.dense_context for checkpoint in config.checkpoints.values()]
        max_samples = options.max_running_requests * (3 * self.max_drafts + 2)  # drafts, each row's sample and flag
        on_device = isinstance(self.ops, DeviceOps)
        self.sampled = SampledTokens(config.model.vocab_size, max_samples, self.ops.device, on_device)
        self.grammars = GrammarMatchers(config.checkpoints["target"], convert_vocabulary)
        self.sampler = Sampler(self.ops, self.grammars, self.sampled, config.model.vocab_size)

        self._log_notices()
        loaded = {owner: self.load(checkpoint, owner) for owner, checkpoint in config.checkpoints.items()}
        self.draft_model = loaded["draft"].model if "draft" in loaded else None
        digests = {
            owner: LoadedDigests(each.rope_digest, weights_digest(self.group.all_gather_ints(each.read_digests)))
            for owner, each in loaded.items()
        }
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
        )

    def free_memory(self) -> int:
        if self.config.options.device == "cuda":
            return torch.cuda.mem_get_info()[0]
        return free_host_memory() // self.config.num_local_ranks

    def _log_notices(self) -> None:
        for owner, checkpoint in self.config.checkpoints.items():
            for notice in checkpoint.config.notices if self.group.rank == 0 else ():
                log.warning("%s model: %s", owner, notice)

    def has_room_for(self, checkpoint: Checkpoint, num_kept: int) -> bool:
        """Once all but that many of the present sets of weights have been dropped."""
        needed = self.config.bytes_of(checkpoint)
        freed = max(0, len(self.weights) - num_kept) * self.config.bytes_of(self.config.checkpoints["target"])
        untouched = self.pool.data.nbytes if self.pool.data.is_cpu and num_kept else 0  # at most; it looks free
        return needed + untouched <= freed + _USABLE_SHARE * self.free_memory()

    def load(self, checkpoint: Checkpoint, owner: str = "target", only_read: bool = False) -> LoadedModel:
        """It needs no other rank, so steps may run meanwhile. With `only_read`, only the digests are of any use."""
        config = self.config
        ops = cast(Ops, KeepNothing()) if only_read else self.ops
        group = self.group if owner == "target" else TensorParallelGroup()  # every rank has all of a draft model
        loader = WeightLoader(checkpoint, ops, config.dtype, config.options.quantization, group)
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
            # Shards are added up by torch, which a CUDA graph records and the CPU's recorder does not.
            recording=self.sampled.on_device or self.config.num_shards == 1,
        )
        fingerprint = self.fingerprint_with(weights_digest)
        weights = Weights(fingerprint, model, batch_runner, self._make_drafter(model, batch_runner))
        self.weights.setdefault(root_key(fingerprint), weights)

    def drop_weights(self, key: bytes) -> None:
        """No step may be using them."""
        del self.weights[key]
        return_freed_memory()

    def _make_drafter(self, model: Model, batch_runner: BatchRunner) -> Drafter:
        match self.config.speculative_algorithm:
            case "mtp":
                max_sequences = self.config.options.max_running_requests
                return MtpDrafter(model, batch_runner, self.sampler, max_sequences, self.page_size)
            case "standalone":
                assert self.draft_model is not None
                return StandaloneDrafter(self.draft_model, batch_runner, self.sampler)
            case _:  # with "none" the depth is 0, so it is never asked
                return NgramDrafter()

    def _check_ranks_agree(self) -> None:
        options = self.config.options
        drafting = [self.config.speculative_algorithm, self.max_drafts]
        limits = [self.context_length, options.chunked_prefill_size, options.max_running_requests]
        summary = int(json_digest([self.first_fingerprint, drafting, limits])[:15], 16)  # fits an int64
        if len(set(self.group.all_gather_ints([summary]))) > 1:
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
        (result,) = self.step([seq])
        # As a step does when its batch has prompt rows too, and when it reports logprobs.
        hidden = self.ops.read(result.hidden[:, None], upload([0], self.ops.device))
        self.ops.log_softmax(self.newest.model.logits(hidden))
        if isinstance(self.pool.memory, DeviceMemory):
            self.pool.memory.checksums([0])

    def step(self, sequences: list[ScheduledSequence]) -> list[StepResult]:
        """On return the pages are written, so a copy may start at once."""
        self.grammars.begin_step({seq.id for seq in sequences})
        self.sampler.begin_step(sequences)
        by_weights: dict[bytes, list[ScheduledSequence]] = {}
        for seq in sequences:
            by_weights.setdefault(seq.root_key, []).append(seq)
        results = {
            key: iter(self._step(self.weights[key] if key else self.newest, own)) for key, own in by_weights.items()
        }
        return [next(results[seq.root_key]) for seq in sequences]

    def _step(self, weights: Weights, sequences: list[ScheduledSequence]) -> list[StepResult]:
        """All of it is queued before the host waits."""
        model = weights.model
        self.sampled.clear()
        for seq in sequences:
            if seq.copy_from is not None:
                self.pool.data[seq.pages[seq.start // self.page_size]] = self.pool.data[seq.copy_from]
        drafts = self._draft(weights.drafter, sequences)

        entries, batch, num_rows = [], [], 0
        for seq, own_drafts in zip(sequences, drafts, strict=True):
            tokens = seq.tokens[seq.start : seq.stop] + own_drafts
            entries.append(_Entry(seq, StepResult(drafts=own_drafts), first_row=num_rows))
            batch.append(SequenceRows(tokens, seq.start, seq.pages))
            num_rows += len(tokens)
        hidden = weights.batch_runner.run(model.forward, batch)
        if self.draft_model:  # its fields are in the same pages, so it must see every row too
            weights.batch_runner.run(self.draft_model.forward, batch)

        sampling = [entry for entry in entries if entry.seq.samples]
        verified = self._verify(model, hidden, sampling) if sampling else _Verified(hidden[:0], [], [])
        if model.mtp:
            pages = carry_pages(sequences, drafts, verified.samples, self.sampled, self.page_size)
            self.ops.write(model.mtp.carry, pages, hidden)

        self.sampled.wait()
        self._accept(model, sampling, verified, hidden)
        for seq, result, first_row in entries:
            num_committed = seq.stop - seq.start + result.num_accepted
            result.hidden = hidden[first_row : first_row + num_committed]
            if seq.score_from is not None:
                self._score_prompt(model, seq, result, seq.score_from)
            if result.tokens and seq.params and seq.params.routed_experts:
                result.routed_experts = self._routed_experts(seq, seq.start + len(result.tokens))
        return [entry.result for entry in entries]

    def _draft(self, drafter: Drafter, sequences: list[ScheduledSequence]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in sequences]
        drafting = [index for index, seq in enumerate(sequences) if seq.num_drafts]
        drafting.sort(key=lambda index: -sequences[index].num_drafts)
        if drafting:
            runs = drafter.draft([sequences[index] for index in drafting])
            for index, run in zip(drafting, runs, strict=True):
                drafts[index] = run
        return drafts

    def _verify(self, model: Model, hidden: Tensor, entries: list[_Entry]) -> _Verified:
        """Sample after each pending token, and after each draft."""
        rows, row_indices = [], []
        for seq, result, first_row in entries:
            for count in range(len(result.drafts) + 1):
                rows.append(SampleRow(seq, result.drafts[:count]))
                row_indices.append(first_row + count)
        if len(rows) < len(hidden):  # the batch has prompt rows too
            hidden = self.ops.read(hidden[:, None], upload(row_indices, hidden.device))
        logits = model.logits(hidden)
        return _Verified(logits, self.sampler.sample(logits, rows), self.sampled.add(finite_rows(logits)))

    def _accept(self, model: Model, entries: list[_Entry], verified: _Verified, hidden: Tensor) -> None:
        """Keep each sequence's samples up to and including the first that differs from its draft.

        They also end before a row whose logits are not finite. Only the pending token's row fails a request. If a
        draft's row is the bad one, that draft is pending in the next step, so the request fails after the same
        tokens as it would without speculation.
        """
        samples = self.sampled.to_host(verified.samples)
        finite = self.sampled.to_host(verified.finite)
        row = 0
        for entry in entries:
            seq, result, _ = entry
            assert seq.params is not None
            result.drafts = self.sampled.to_host(result.drafts)
            for index, draft in enumerate([*result.drafts, None], row):
                if not finite[index]:
                    self._rewind_carry(model, entry, hidden)
                    break
                token = samples[index]
                result.tokens.append(token)
                if token != draft or token in seq.params.stop_token_ids:
                    break
            if result.tokens and seq.params.logprobs is not None:
                kept = verified.logits[row : row + len(result.tokens)]
                if seq.params.processed_logprobs:
                    kept = self.sampler.as_sampled(kept, seq, result.tokens)
                result.logprobs = self.sampler.logprobs(kept, result.tokens, seq.params.logprobs)
            result.error = self.grammars.errors.get(seq.id) if result.tokens else NAN_LOGITS_ERROR
            row += len(result.drafts) + 1

    def _rewind_carry(self, model: Model, entry: _Entry, hidden: Tensor) -> None:
        """The device took a bad row to be committed. The page may yet be shared, so it gets the last good row's."""
        seq, result, first_row = entry
        if model.mtp and result.tokens:
            last = len(result.tokens) - 1
            page = seq.pages[(seq.start + last) // self.page_size]
            self.ops.write(model.mtp.carry, upload([page], hidden.device), hidden[first_row + last][None])
            self.sampled.wait()

    def _score_prompt(self, model: Model, seq: ScheduledSequence, result: StepResult, score_from: int) -> None:
        assert seq.params is not None
        first = max(seq.start, score_from)
        if first >= seq.stop:
            return
        logits = model.logits(result.hidden[first - seq.start :])
        if finite_rows(logits).all():
            next_tokens = seq.tokens[first + 1 : seq.stop + 1]
            result.logprobs = self.sampler.prompt_logprobs(logits, next_tokens, seq.params.prompt_logprobs or 0)
        else:
            result.error = NAN_LOGITS_ERROR

    def _routed_experts(self, seq: ScheduledSequence, stop: int) -> bytes:
        start = 0 if len(seq.tokens) == seq.prompt_length else seq.start
        return self.config.model.routed_experts.read(self.pool.fields_of("target"), seq.pages, start, stop)
