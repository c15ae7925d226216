"""Runs the same few steps on any arrangement of ranks, each of which has a simulated device."""

import os
import pickle
from dataclasses import replace
from typing import NamedTuple

from gpu_checks.geometries import FP8_WEIGHTS, TINY
from gpu_checks.simulated.device import simulated_device
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ListEdit, NewSequence, PrefillChunk, ScheduledSequence, StepPlan
from kvbaton.server.worker.ranks import rendezvous
from kvbaton.server.worker.ranks.startup import load_runner

MODEL = TINY | FP8_WEIGHTS | {"n_routed_experts": 8, "num_experts_per_tok": 3}
FLAGS = {
    "device": "cuda",
    "dtype": "bfloat16",
    "kv_cache_dtype": "fp8_e4m3",
    "page_size": 4,
    "max_total_tokens": 64,
    "context_length": 16,
    "chunked_prefill_size": 16,
    "max_running_requests": 3,
    "speculative_num_steps": "1",
    "threads": 1,
}
PROMPTS = [[3, 1, 4], [2, 7, 1, 8, 2, 8, 1, 8, 2, 8], [5, 9]]  # only the second is long enough for the indexer
PARAMS = SequenceParams(max_tokens=4, temperature=1, logprobs=1)
PREFILL = None
# Each step gives some of the sequences a number of drafts, or prefills them. That has too many rows for a graph.
STEPS = [{0: PREFILL, 1: PREFILL, 2: PREFILL}, {0: 1, 1: 0, 2: 1}, {0: 0}]


class StepRecord(NamedTuple):
    answers: dict[int, tuple]  # by sequence. Only a leader has any
    waits: list[str]
    num_captures: int
    num_replays: int
    eager_kernels: set[str]


def _plan(depths, page_size):
    plan = StepPlan()
    for number, depth in depths.items():
        prompt = PROMPTS[number]
        chunk = PrefillChunk(0, len(prompt) - 1) if depth is PREFILL else None
        num_pages = FLAGS["context_length"] // page_size
        plan.sequences.append(ScheduledSequence(number, serial=0, chunk=chunk, num_drafts=depth or 0))
        plan.new_sequences.append(NewSequence(number, 0, len(prompt), replace(PARAMS, seed=number)))
        plan.token_edits.append(ListEdit(number, 0, prompt))
        plan.page_edits.append(ListEdit(number, 0, [1 + number * num_pages + page for page in range(num_pages)]))
    return plan


def run_steps(runner, card=None):
    """The first group has the first two sequences, and the last group has the third."""
    groups = runner.mesh.dp
    owners = [0, 0, groups.size - 1]
    for step in STEPS:
        own = {number: depth for number, depth in step.items() if owners[number] == groups.rank}
        if card:
            card.clear_record()
        results = runner.run_to_end(_plan(own, runner.page_size))
        answers = {number: (one.drafts, one.tokens, one.logprobs) for number, one in zip(own, results, strict=False)}
        if card:
            yield StepRecord(answers, card.waits, card.num_captures, card.num_replays, set(card.eager_kernels))
        else:
            yield answers


def start_quickly(card, options, rank=0):
    """Starts as a worker's rank does, but its warm-up runs no kernel."""
    card.runs_kernels = False
    runner = load_runner(options, EngineConfig(options), rank)
    card.synchronize()
    card.runs_kernels = True
    return runner


def run_rank(options, rank, folder):
    os.environ[rendezvous.URL_VARIABLE] = f"file://{folder}/rendezvous"
    with simulated_device() as card:
        runner = start_quickly(card, options, rank)
        (folder / f"{rank}.records").write_bytes(pickle.dumps(list(run_steps(runner, card))))
        runner.mesh.gather_from_all("done")
    os._exit(0)
