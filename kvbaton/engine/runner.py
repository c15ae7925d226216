"""Owns the weights and the pool, and runs one step: draft, verify, commit."""

import hashlib
import json
from dataclasses import asdict
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.batch import Batcher, Span
from kvbaton.engine.cache.pool import Pool
from kvbaton.engine.config import Blueprint, cores, free_host_memory
from kvbaton.engine.device import Drawn, upload
from kvbaton.engine.distributed.group import Group
from kvbaton.engine.grammar import Grammars
from kvbaton.engine.models import rope
from kvbaton.engine.models.deepseek_v32 import Model
from kvbaton.engine.models.loader import Weights
from kvbaton.engine.sampling import Sampler
from kvbaton.engine.sequence import Result, SamplingParams, Work
from kvbaton.engine.speculative.drafters import Drafter, MtpDrafter, NgramDrafter, StandaloneDrafter
from kvbaton.engine.speculative.tuner import AUTO_DEPTH_LIMIT
from kvbaton.kernels import load_backend
from kvbaton.kernels.ops import DeviceOps

Entry = tuple[Work, Result, int]  # and the work's first row in the batch


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


class Runner:
    def __init__(self, blueprint: Blueprint, rank: int = 0) -> None:
        """With several ranks, each makes a runner, and all are given the same steps."""
        options, self.page_size = blueprint.options, blueprint.layout.page_size
        self.group = Group(rank, options.tp_size, blueprint.slices)
        self.ops = load_backend(blueprint.backend, options.threads or cores(), options.device, blueprint.dtype)
        free = torch.cuda.mem_get_info()[0] if options.device == "cuda" else free_host_memory() // blueprint.local_ranks
        self.pages = min(self.group.everyones([blueprint.pool_pages(free)]))
        self.context = min(blueprint.context, self.pages * self.page_size)
        self.pool = Pool(blueprint.layout, self.pages, self.ops)
        # Everything that decides a page's bytes. Workers compare it field by field, and it roots every page's name.
        self.fingerprint = {
            "page_size": str(self.page_size),
            "kv_cache_dtype": blueprint.cache_dtype,
            "dtype": blueprint.dtype,
            "index_topk": str(blueprint.config.index_topk),
            "quantization": options.quantization or "none",
            "kernel_backend": self.ops.numerics,
            "tp_slices": str(blueprint.slices),
            "draft_layers": f"mtp {int(blueprint.config.mtp)}, standalone {int('draft' in blueprint.checkpoints)}",
        }
        self.models = {owner: self._load(blueprint, owner) for owner in blueprint.checkpoints}
        self.model = self.models["target"]
        steps = options.speculative_num_steps
        self.fixed_depth = 0 if blueprint.algorithm == "none" else None if steps == "auto" else int(steps)
        self.max_depth = AUTO_DEPTH_LIMIT if self.fixed_depth is None else self.fixed_depth
        spans = options.max_running_requests
        rows = options.chunked_prefill_size + spans * (self.max_depth + 1)
        topk = min(model.config.index_topk for model in self.models.values())
        lazy = isinstance(self.ops, DeviceOps)
        self.drawn = Drawn(blueprint.config.vocab_size, spans * (2 * self.max_depth + 1), self.ops.device, lazy)
        self.batcher = Batcher(self.ops, self.drawn, rows, spans, self.context, self.page_size, topk)
        self.batcher.recording = lazy or blueprint.slices == 1  # only a device's recordings take in torch's own ops
        self.sampler = Sampler(self.ops, Grammars(blueprint.checkpoints["target"]), self.drawn)
        self.drafter: Drafter = NgramDrafter()
        if blueprint.algorithm == "mtp":
            self.drafter = MtpDrafter(self.model, self.batcher, self.sampler, spans, self.page_size)
        elif blueprint.algorithm == "standalone":
            self.drafter = StandaloneDrafter(self.models["draft"], self.batcher, self.sampler)
        shared = _digest([self.fingerprint, blueprint.algorithm, self.max_depth, self.context, rows, spans])
        if len(set(self.group.everyones([int(shared[:15], 16)]))) > 1:
            raise ValueError("the ranks of this worker were started with different models or flags")

    def _load(self, blueprint: Blueprint, owner: str) -> Model:
        checkpoint = blueprint.checkpoints[owner]
        group = self.group if owner == "target" else Group()  # a draft model is small, so each rank has all of it
        weights = Weights(checkpoint, self.ops, blueprint.dtype, blueprint.options.quantization, group)
        speeds, gain = rope.frequencies(checkpoint.config, blueprint.context)
        fields = {name.split(".", 1)[1]: view for name, view in self.pool.fields.items() if name.startswith(owner)}
        rotations = rope.rotation_table(speeds, gain, self.context).to(self.ops.device)
        model = Model(checkpoint.config, weights, fields, rotations)
        prefix = "" if owner == "target" else f"{owner}_"
        self.fingerprint[f"{prefix}config"] = _digest(asdict(checkpoint.config))
        self.fingerprint[f"{prefix}rope"] = _digest([speeds.tolist(), gain])
        self.fingerprint[f"{prefix}weights"] = weights.digest()
        return model

    def warm_up(self) -> None:
        """Compile or load every kernel now, so that no request waits for one. Scribbles on page 0."""
        length = min(self.context, 1 + self.max_depth + max(m.config.index_topk for m in self.models.values()))
        depth, params = min(self.max_depth, length - 2), SamplingParams(logprobs=1)
        tokens, pages = [0] * (length - depth), [0] * -(-length // self.page_size)
        self.step([Work("", tokens, pages, len(tokens) - 1, len(tokens), depth, len(tokens), params, None, True)])
        if not isinstance(self.pool.memory, np.ndarray):
            self.pool.memory.checksums([0])

    def step(self, works: list[Work]) -> list[Result]:
        """All of it is queued before the host waits. On return the pages are written, so a copy may start at once."""
        self.drawn.clear()
        self.sampler.grammars.keep_only({work.id for work in works})
        results = [Result() for _ in works]
        if drafting := sorted((i for i, work in enumerate(works) if work.depth), key=lambda i: -works[i].depth):
            for i, drafts in zip(drafting, self.drafter.draft([works[i] for i in drafting]), strict=True):
                results[i].drafts = drafts
        spans = [
            Span(work.tokens[work.start : work.stop] + result.drafts, work.start, work.pages)
            for work, result in zip(works, results, strict=True)
        ]
        # Every model that has fields in the page sees every row, whichever drafter is in use.
        hidden, *_ = (self.batcher.run(model.forward, spans) for model in self.models.values())
        offsets = list(accumulate((len(span.tokens) for span in spans), initial=0))
        step = list(zip(works, results, offsets, strict=False))
        sampling = [entry for entry in step if entry[0].samples]
        logits, samples = self._verify(hidden, sampling) if sampling else (hidden, [])
        if self.model.mtp:
            self._write_carries(self.model.mtp.carry, hidden, step, samples)
        self.drawn.wait()
        self._accept(sampling, logits, self.drawn.on_host(samples))
        for work, result, offset in step:
            result.hidden = hidden[offset : offset + work.stop - work.start + result.accepted]
            if work.score_from is not None:
                self._score(result.hidden, work, result, work.score_from)
        return results

    def _verify(self, hidden: Tensor, step: list[Entry]) -> tuple[Tensor, list[int]]:
        """Sample after the pending token, and after each draft."""
        rows = [(work, result.drafts[:n]) for work, result, _ in step for n in range(len(result.drafts) + 1)]
        if len(rows) < len(hidden):
            wanted = [offset + n for _, result, offset in step for n in range(len(result.drafts) + 1)]
            hidden = self.ops.read(hidden[:, None], upload(wanted, hidden.device))
        logits = self.model.logits(hidden)
        return logits, self.sampler.sample(logits, rows)

    def _accept(self, step: list[Entry], logits: Tensor, samples: list[int]) -> None:
        """Keep each sequence's samples up to the first that its drafts did not foresee."""
        row = 0
        for work, result, _ in step:
            assert work.params is not None
            result.drafts = self.drawn.on_host(result.drafts)
            for token, draft in zip(samples[row:], [*result.drafts, None], strict=False):
                result.tokens.append(token)
                if token != draft or token in work.params.stop_token_ids:
                    break
            if work.params.logprobs is not None:
                kept = logits[row : row + len(result.tokens)]
                result.logprobs = self.sampler.logprobs(kept, result.tokens, work.params.logprobs)
            result.error = self.sampler.grammars.errors.get(work.id)
            row += len(result.drafts) + 1

    def _score(self, hidden: Tensor, work: Work, result: Result, scored: int) -> None:
        assert work.params is not None
        first = max(work.start, scored)
        if first < work.stop:
            logits = self.model.logits(hidden[first - work.start :])
            following = work.tokens[first + 1 : work.stop + 1]
            result.logprobs = self.sampler.logprobs(logits, following, work.params.logprobs or 0)

    def _write_carries(self, carry: Tensor, hidden: Tensor, step: list[Entry], samples: list[int]) -> None:
        """Each page that gained a committed token keeps the hidden state of its last one.

        The device works out which that is. It looks past stop tokens: what follows one is in no page that gets a name.
        """
        size, remaining = self.page_size, iter(samples)
        rows: list[tuple[int, ...]] = []
        for work, result, offset in step:
            last = work.stop + len(result.drafts) - 1
            drafts = iter(result.drafts)
            for position in range(work.start, last + 1):
                sample = next(remaining) if work.samples else 0
                ends = position == last or (position + 1) % size == 0
                rows.append((sample, next(drafts, sample), offset, ends, work.pages[position // size]))
        sampled, drafted, first, ending, pages = self.drawn.array(list(zip(*rows, strict=True)))
        self.drawn.resolve(sampled)
        self.drawn.resolve(drafted)
        wrong = sampled != drafted  # about the token after this row
        earlier = wrong.cumsum(0) - 1 * wrong
        kept = (earlier == earlier[first]) & (wrong | (ending > 0))
        self.ops.write(carry, torch.as_tensor((pages + 1) * kept - 1), hidden)
