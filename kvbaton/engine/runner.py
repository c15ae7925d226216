"""Owns the weights and the pool, and runs one step: draft, verify, commit."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.engine.batch import BatchRunner, SequenceRows
from kvbaton.engine.cache.pool import DeviceMemory, PagePool
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.device import SampledTokens, finite_rows, upload
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.fingerprint import LoadedDigests, json_digest, make_fingerprint, root_key
from kvbaton.engine.grammar import ConvertVocabulary, GrammarMatchers
from kvbaton.engine.hardware import free_host_memory, num_cores
from kvbaton.engine.models.family import Model
from kvbaton.engine.models.loader import WeightLoader
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.sampling import Sampler, SampleRow
from kvbaton.engine.scheduler import SchedulerConfig
from kvbaton.engine.sequence import SamplingParams
from kvbaton.engine.speculative.carries import carry_pages
from kvbaton.engine.speculative.drafters import Drafter, MtpDrafter, NgramDrafter, StandaloneDrafter
from kvbaton.engine.speculative.tuner import MAX_AUTO_DEPTH
from kvbaton.engine.step import NAN_LOGITS_ERROR, ScheduledSequence, StepResult
from kvbaton.kernels import load_backend
from kvbaton.kernels.ops import DeviceOps
from kvbaton.rounding import cdiv

log = logging.getLogger(__name__)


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

    With several ranks, each has a runner, and all are given the same steps.
    """

    def __init__(self, config: EngineConfig, rank: int = 0, convert_vocabulary: ConvertVocabulary = dict) -> None:
        options = config.options
        self.config = config
        self.group = TensorParallelGroup(rank, options.tp_size, config.num_shards)
        self.ops = load_backend(config.backend, options.threads or num_cores(), options.device, config.dtype)
        self.page_size = config.page_size
        self.num_pages = min(self.group.all_gather_ints([config.num_pool_pages(self._free_memory())]))
        self.context_length = min(config.context_length, self.num_pages * self.page_size)
        self.pool = PagePool(config.layout, self.num_pages, self.ops)

        loaded = {owner: self._load_model(owner) for owner in config.checkpoints}
        self.model = loaded["target"][0]
        self.draft_model = loaded["draft"][0] if "draft" in loaded else None
        digests = {owner: digests for owner, (_, digests) in loaded.items()}
        self.fingerprint = make_fingerprint(config, self.ops.numerics, digests)

        self.max_drafts = MAX_AUTO_DEPTH if config.fixed_draft_depth is None else config.fixed_draft_depth
        self._dense_contexts = [checkpoint.config.dense_context for checkpoint in config.checkpoints.values()]
        max_sequences = options.max_running_requests
        on_device = isinstance(self.ops, DeviceOps)
        max_samples = max_sequences * (3 * self.max_drafts + 2)  # each draft, and each row's sample and flag
        self.sampled = SampledTokens(config.model.vocab_size, max_samples, self.ops.device, on_device)
        self.batch_runner = BatchRunner(
            self.ops,
            self.sampled,
            max_rows=options.chunked_prefill_size + max_sequences * (self.max_drafts + 1),
            max_sequences=max_sequences,
            context_length=self.context_length,
            page_size=self.page_size,
            extra_columns=config.batch_columns,
            smallest_context=min(filter(None, self._dense_contexts), default=self.context_length),
            # Shards are added up by torch, which a CUDA graph records and the CPU's recorder does not.
            recording=on_device or config.num_shards == 1,
        )
        self.grammars = GrammarMatchers(config.checkpoints["target"], convert_vocabulary)
        self.sampler = Sampler(self.ops, self.grammars, self.sampled, config.model.vocab_size)
        self.drafter = self._make_drafter()
        self._check_ranks_agree()

    @property
    def scheduler_config(self) -> SchedulerConfig:
        options = self.config.options
        return SchedulerConfig(
            num_pages=self.num_pages,
            page_size=self.page_size,
            chunk_size=options.chunked_prefill_size,
            max_running=options.max_running_requests,
            root_key=root_key(self.fingerprint),
            fixed_draft_depth=self.config.fixed_draft_depth,
            prefix_caching=not options.disable_radix_cache,
        )

    def _free_memory(self) -> int:
        if self.config.options.device == "cuda":
            return torch.cuda.mem_get_info()[0]
        return free_host_memory() // self.config.num_local_ranks

    def _load_model(self, owner: str) -> tuple[Model, LoadedDigests]:
        config = self.config
        checkpoint = config.checkpoints[owner]
        if self.group.rank == 0:
            for notice in checkpoint.config.notices:
                log.warning("%s model: %s", owner, notice)
        group = self.group if owner == "target" else TensorParallelGroup()  # every rank has all of a draft model
        weights = WeightLoader(checkpoint, self.ops, config.dtype, config.options.quantization, group)
        rotary = RotaryTables(config.context_length, self.context_length, self.ops.device)
        model = checkpoint.config.build(weights, self.pool.fields_of(owner), rotary)
        return model, LoadedDigests(rope=json_digest(rotary.frequencies), weights=weights.digest())

    def _make_drafter(self) -> Drafter:
        match self.config.speculative_algorithm:
            case "mtp":
                max_sequences = self.config.options.max_running_requests
                return MtpDrafter(self.model, self.batch_runner, self.sampler, max_sequences, self.page_size)
            case "standalone":
                assert self.draft_model is not None
                return StandaloneDrafter(self.draft_model, self.batch_runner, self.sampler)
            case _:  # with "none" the depth is 0, so it is never asked
                return NgramDrafter()

    def _check_ranks_agree(self) -> None:
        options = self.config.options
        drafting = [self.config.speculative_algorithm, self.max_drafts]
        limits = [self.context_length, options.chunked_prefill_size, options.max_running_requests]
        summary = int(json_digest([self.fingerprint, drafting, limits])[:15], 16)  # fits an int64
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
        self.ops.log_softmax(self.model.logits(hidden))
        if isinstance(self.pool.memory, DeviceMemory):
            self.pool.memory.checksums([0])

    def step(self, sequences: list[ScheduledSequence]) -> list[StepResult]:
        """All of it is queued before the host waits. On return the pages are written, so a copy may start at once."""
        self.sampled.clear()
        self.grammars.begin_step({seq.id for seq in sequences})
        self.sampler.begin_step(sequences)
        for seq in sequences:
            if seq.copy_from is not None:
                self.pool.data[seq.pages[seq.start // self.page_size]] = self.pool.data[seq.copy_from]
        drafts = self._draft(sequences)

        entries, batch, num_rows = [], [], 0
        for seq, own_drafts in zip(sequences, drafts, strict=True):
            tokens = seq.tokens[seq.start : seq.stop] + own_drafts
            entries.append(_Entry(seq, StepResult(drafts=own_drafts), first_row=num_rows))
            batch.append(SequenceRows(tokens, seq.start, seq.pages))
            num_rows += len(tokens)
        hidden = self.batch_runner.run(self.model.forward, batch)
        if self.draft_model:  # its fields are in the same pages, so it must see every row too
            self.batch_runner.run(self.draft_model.forward, batch)

        sampling = [entry for entry in entries if entry.seq.samples]
        verified = self._verify(hidden, sampling) if sampling else _Verified(hidden[:0], [], [])
        if self.model.mtp:
            pages = carry_pages(sequences, drafts, verified.samples, self.sampled, self.page_size)
            self.ops.write(self.model.mtp.carry, pages, hidden)

        self.sampled.wait()
        self._accept(sampling, verified, hidden)
        for seq, result, first_row in entries:
            num_committed = seq.stop - seq.start + result.num_accepted
            result.hidden = hidden[first_row : first_row + num_committed]
            if seq.score_from is not None:
                self._score_prompt(seq, result, seq.score_from)
        return [entry.result for entry in entries]

    def _draft(self, sequences: list[ScheduledSequence]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in sequences]
        drafting = [index for index, seq in enumerate(sequences) if seq.num_drafts]
        drafting.sort(key=lambda index: -sequences[index].num_drafts)
        if drafting:
            runs = self.drafter.draft([sequences[index] for index in drafting])
            for index, run in zip(drafting, runs, strict=True):
                drafts[index] = run
        return drafts

    def _verify(self, hidden: Tensor, entries: list[_Entry]) -> _Verified:
        """Sample after each pending token, and after each draft."""
        rows, row_indices = [], []
        for seq, result, first_row in entries:
            for count in range(len(result.drafts) + 1):
                rows.append(SampleRow(seq, result.drafts[:count]))
                row_indices.append(first_row + count)
        if len(rows) < len(hidden):  # the batch has prompt rows too
            hidden = self.ops.read(hidden[:, None], upload(row_indices, hidden.device))
        logits = self.model.logits(hidden)
        return _Verified(logits, self.sampler.sample(logits, rows), self.sampled.add(finite_rows(logits)))

    def _accept(self, entries: list[_Entry], verified: _Verified, hidden: Tensor) -> None:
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
                    self._rewind_carry(entry, hidden)
                    break
                token = samples[index]
                result.tokens.append(token)
                if token != draft or token in seq.params.stop_token_ids:
                    break
            if result.tokens and seq.params.logprobs is not None:
                kept = verified.logits[row : row + len(result.tokens)]
                result.logprobs = self.sampler.logprobs(kept, result.tokens, seq.params.logprobs)
            result.error = self.grammars.errors.get(seq.id) if result.tokens else NAN_LOGITS_ERROR
            row += len(result.drafts) + 1

    def _rewind_carry(self, entry: _Entry, hidden: Tensor) -> None:
        """The device took a bad row to be committed. The page may yet be shared, so it gets the last good row's."""
        seq, result, first_row = entry
        if self.model.mtp and result.tokens:
            last = len(result.tokens) - 1
            page = seq.pages[(seq.start + last) // self.page_size]
            self.ops.write(self.model.mtp.carry, upload([page], hidden.device), hidden[first_row + last][None])
            self.sampled.wait()

    def _score_prompt(self, seq: ScheduledSequence, result: StepResult, score_from: int) -> None:
        assert seq.params is not None
        first = max(seq.start, score_from)
        if first >= seq.stop:
            return
        logits = self.model.logits(result.hidden[first - seq.start :])
        if finite_rows(logits).all():
            next_tokens = seq.tokens[first + 1 : seq.stop + 1]
            result.logprobs = self.sampler.logprobs(logits, next_tokens, seq.params.logprobs or 0)
        else:
            result.error = NAN_LOGITS_ERROR
