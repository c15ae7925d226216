"""Checks of whole steps. Each raises AssertionError if it fails, and returns its figures."""

import gc
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.timing import Figures
from gpu_checks.checkpoints import write_checkpoint
from gpu_checks.geometries import Config, write_config
from kvbaton.engine.cache.pool import DeviceMemory
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import PrefillChunk, StepResult, plan_alone
from kvbaton.kernels.triton.common import INTERPRETED


class Steps:
    def __init__(self, config: Config, folder: Path, device: str, cache_dtype: str) -> None:
        self.config, self.path, self.device = parse_config(config), write_config(config, folder), device
        self.raw_config = config
        self.cache_dtype = cache_dtype
        self.is_real = not INTERPRETED  # or else all is as small as can be
        self.length, self.page, self.depth = (
            (2 * self.config.dense_context or 4096, 64, 3) if self.is_real else (10, 4, 1)
        )
        if self.is_real:
            self.page = max(self.page, self.config.DEFAULT_PAGE_SIZE)
        self.tokens = torch.randint(self.config.vocab_size, (self.length,)).tolist()
        self.pages = list(range(self.length // self.page + 2))
        self.params = SequenceParams(max_tokens=24 if self.is_real else 2, temperature=1, top_p=0.9, logprobs=2)

    def engine(self, path: str | None = None, **changes: Any) -> Engine:
        """Its pool starts as NaN, so that a read of anything unwritten shows."""
        options: dict[str, Any] = {
            "load_format": "dummy",
            "device": self.device,
            "kernel_backend": "triton",
            "kv_cache_dtype": self.cache_dtype,
            "page_size": self.page,
            "max_total_tokens": 16 * self.length,
            "chunked_prefill_size": self.length,
            "max_running_requests": 8 if self.is_real else 1,
            "speculative_num_steps": str(self.depth),
        }
        gc.collect()  # an earlier engine's graphs must not be freed in the middle of a capture
        engine = Engine(EngineOptions(path or self.path, **options | changes))
        engine.runner.pool.data.fill_(255)
        return engine

    def _answers(self, engine: Engine) -> list[Any]:
        lengths = (self.length, 3, self.length // 2 - 9, 200) if self.is_real else (self.length - 1,)
        answers = engine.generate([(self.tokens[-length:], self.params) for length in lengths])
        return [(answer.tokens, answer.logprobs) for answer in answers]

    def prefill(self, engine: Engine, pages: list[int] | None = None) -> None:
        chunk = PrefillChunk(0, self.length - 1)
        engine.runner.run_to_end(plan_alone(self.tokens, pages or self.pages, chunk=chunk))

    def decode(self, engine: Engine, pages: list[int], depth: int, params: SequenceParams) -> StepResult:
        """Always the same step, so it may be repeated."""
        (result,) = engine.runner.run_to_end(plan_alone(self.tokens, pages, params, num_drafts=depth))
        return result

    def invariance(self) -> Figures:
        alone = self._answers(self.engine(max_running_requests=1, speculative_algorithm="none"))
        assert self._answers(self.engine(chunked_prefill_size=self.length // 2 + 1)) == alone
        return {"tokens": sum(len(tokens) for tokens, _ in alone)}

    def replay(self) -> Figures:
        """The graphs are captured at start, while another thread copies pages and takes their checksums."""
        replayed, eager, stop = self.engine(), self.engine(), threading.Event()
        eager.runner.newest.batch_runner.captures = False

        def copy() -> None:
            memory = replayed.runner.pool.memory
            assert isinstance(memory, DeviceMemory)
            while not stop.wait(0.001 if self.is_real else 1):
                memory[2] = memory[1]
                assert len(set(memory.checksums([1, 2]))) == 1

        with ThreadPoolExecutor(1) as thread:
            copying, began = thread.submit(copy), time.perf_counter()
            try:
                replayed.warm_up()
            finally:
                stop.set()
            copying.result()
        seconds = time.perf_counter() - began
        replayed.runner.pool.data.fill_(255)
        assert self._answers(replayed) == self._answers(eager)
        assert torch.equal(replayed.runner.pool.data, eager.runner.pool.data)
        return {"warm-up, s": seconds}

    def last_pages(self) -> Figures:
        """Of a pool that takes most of the card."""
        most_of_the_card = {"max_total_tokens": None, "mem_fraction_static": 0.88 if self.is_real else 0.5}
        engine = self.engine(**most_of_the_card) if self.device == "cuda" else self.engine()
        results = []
        for pages in self.pages, [engine.runner.num_pages - 1 - page for page in self.pages]:
            self.prefill(engine, pages)
            result = self.decode(engine, pages, self.depth, self.params)
            results.append((result.drafts, result.tokens, result.logprobs))
        assert results[0] == results[1]
        return {"pool, GB": engine.runner.pool.data.nbytes / 1e9}

    def hand_off(self) -> Figures:
        prefill, decode = self.engine(), self.engine()
        source, target, moved = prefill.runner.pool.memory, decode.runner.pool.memory, [1 + p for p in self.pages[::-1]]
        assert isinstance(source, DeviceMemory) and isinstance(target, DeviceMemory)
        self.prefill(prefill)
        for page, place in zip(self.pages, moved, strict=True):
            target[place] = source[page]
        assert source.checksums(self.pages) == target.checksums(moved) != target.checksums(moved[::-1])
        ours = self.decode(decode, moved, self.depth, self.params)
        theirs = self.decode(prefill, self.pages, self.depth, self.params)
        assert (ours.drafts, ours.tokens, ours.logprobs) == (theirs.drafts, theirs.tokens, theirs.logprobs)
        return {"pages": len(moved)}

    def update(self) -> Figures:
        """Loads new weights beside the old, and the old again in their place. No request then waits for a capture."""
        paths = [write_checkpoint(self.raw_config, Path(self.path) / str(version), version) for version in (0, 1)]
        expected = [self._answers(self.engine(path, load_format="auto")) for path in paths]
        assert expected[0] != expected[1]
        engine = self.engine(paths[0], load_format="auto")
        engine.warm_up()
        figures = Figures()
        for version, in_place in (1, False), (0, True):
            checkpoint, _ = open_update(engine.runner.config.checkpoints["target"], WeightSource(paths[version]))
            began = time.perf_counter()
            assert engine.update_weights(checkpoint, in_place)
            figures["in place, s" if in_place else "beside, s"] = time.perf_counter() - began
            batch_runner = engine.runner.newest.batch_runner
            num_graphs = batch_runner.num_captures
            assert self._answers(engine) == expected[version]
            assert batch_runner.num_captures == num_graphs or self.device == "cpu"  # the interpreter has no graphs
            del batch_runner
        return figures

    def waits(self) -> Figures:
        """The step's one wait is for an event, which torch does not report. So it must report nothing."""
        engine = self.engine()
        params = replace(
            self.params, repetition_penalty=1.1, frequency_penalty=0.1, logit_bias=((1, 2.0),), min_tokens=9
        )
        self.prefill(engine)
        self.decode(engine, self.pages, self.depth, params)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.decode(engine, self.pages, self.depth, params)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
        assert not waits, waits
        return {}

    def _milliseconds(self, step: Callable[[], object]) -> float:
        """Each step ends by reading its token, so the host's clock sees all of it."""
        times = []
        for _ in range(30 if self.is_real else 1):
            began = time.perf_counter()
            step()
            times.append(1000 * (time.perf_counter() - began))
        return statistics.median(times)

    @torch.no_grad()
    def against_transformers(self) -> Figures:
        from transformers import AutoModelForCausalLM, logging

        logging.set_verbosity_error()  # it would list the MTP layer, which it does not load
        logging.disable_progress_bar()
        write_checkpoint(self.raw_config, Path(self.path))  # a GPU's dummy weights repeat, so they would not do
        their_device = self.device if self.is_real else "cpu"  # the simulated device has only what kvbaton needs
        model = AutoModelForCausalLM.from_pretrained(self.path, dtype=torch.bfloat16).to(their_device)
        engine, ids = self.engine(load_format="auto"), torch.tensor([self.tokens], device=their_device)
        (answer,) = engine.generate([(self.tokens, SequenceParams(max_tokens=0, prompt_logprobs=0))])
        out = model(ids[:, :-1], use_cache=True)
        expected = out.logits[0].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()
        error = (torch.tensor([logprob.value for logprob in answer.logprobs]) - expected).abs().median().item()
        assert error < 0.1, f"logprobs are off by {error} at the median"  # unrelated ones would be off by about 1
        theirs = self._milliseconds(
            lambda: model(ids[:, -1:], past_key_values=out.past_key_values).logits.argmax().item()
        )
        self.prefill(engine)

        def ours(depth: int) -> float:
            return self._milliseconds(lambda: self.decode(engine, self.pages, depth, SequenceParams(max_tokens=9)))

        steps = {"step, ms": ours(0), "with drafts, ms": ours(self.depth), "transformers' step, ms": theirs}
        return {"logprob error": error, **steps}
