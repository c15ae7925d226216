"""Runs a kvbaton command with its runner, transport and stores wrapped, to watch them and to make them misbehave.

A test steers the process through `rules.json` in its folder, and reads `trace.jsonl` there.
"""

import errno
import hashlib
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from kvbaton.cli import main as cli
from kvbaton.server.worker.process import Rank, Worker
from kvbaton.transport.base import Range
from kvbaton.transport.storage.stores import seal, unseal
from tests.support import tiny


class Rules:
    def __init__(self, folder):
        self.folder, self.calls = folder, {}

    def __getitem__(self, name):
        return json.loads((self.folder / "rules.json").read_text()).get(name)

    def due(self, name):
        """True on the rule's nth chance."""
        self.calls[name] = self.calls.get(name, 0) + 1 if self[name] else 0
        return self.calls[name] == self[name]

    def reached(self, name):
        (self.folder / name).touch()

    def wait_while(self, name):
        while self[name]:
            self.reached(name)
            time.sleep(0.01)


def page_digests(pool, pages, tokens, size):
    """Of whole pages' raw bytes, and of the committed slots of a partial one."""
    digests = []
    for index, page in enumerate(pages[: -(-tokens // size)]):
        used = tokens - index * size
        parts = [pool.data[page]] if used >= size else [field[page, :used] for field in pool.fields.values()]
        content = b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in parts)
        digests.append(hashlib.md5(content).hexdigest()[:12])
    return digests


def watch(runner, rules):
    step, trace = runner.step, (rules.folder / "trace.jsonl").open("a", buffering=1)
    tiny.poison(runner.pool)

    def watched(works):
        time.sleep(rules["step_delay"] or 0)
        rules.wait_while("hold_steps")
        if any(work.tokens[0] == rules["fatal_token"] for work in works):
            os.kill(os.getpid(), signal.SIGKILL)
        results = step(works)
        for work, result in zip(works, results, strict=True):
            if name := rules["damage"]:
                runner.pool.fields[name].view(torch.uint8)[work.pages] = 0
            if work.samples and not rules["untraced"]:
                pages = page_digests(runner.pool, work.pages, work.start + len(result.tokens), runner.page_size)
                trace.write(json.dumps([work.params.seed, work.start, result.drafts, pages]) + "\n")
        return results

    runner.step = watched
    return runner


def field_bytes(runner, name):
    field = runner.pool.fields[name]
    start = field.data_ptr() - runner.pool.data.data_ptr()
    return start, start + field[0].numel() * field.element_size()


class FaultyTransport:
    def __init__(self, inner, runner, rules):
        self.inner, self.runner, self.rules, self.thread = inner, runner, rules, ThreadPoolExecutor(8)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def write(self, peer, ranges):
        return self.thread.submit(self._write, peer, ranges)

    def _write(self, peer, ranges):
        rules = self.rules
        rules.wait_while("hold_writes")
        if rules.due("freeze_at_write"):
            rules.reached("freeze_at_write")
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(rules["write_delay"] or 0)
        if rules.due("fail_write"):
            raise ConnectionError("injected")
        if rules["shift"]:
            ranges = [a._replace(target=b.target) for a, b in zip(ranges, ranges[1:] + ranges[:1], strict=True)]
        if rules["omit"]:
            start, stop = field_bytes(self.runner, rules["omit"])
            pieces = [(r, at, size) for r in ranges for at, size in ((0, start), (stop, r.size - stop)) if size]
            ranges = [Range(r.source + at, r.target + at, size) for r, at, size in pieces]
        self.inner.write(peer, ranges).result()
        if rules.due("flip_write"):
            source, target, size = ranges[-1]
            page = self.runner.pool.data.flatten()[source : source + size]
            other = int((page != page[0]).nonzero()[0])
            self.inner.write(peer, [Range(source + other, target, 1)]).result()


class FaultyStore:
    def __init__(self, inner, name, worker, rules):
        self.inner, self.name, self.worker, self.rules = inner, name, worker, rules

    def get(self, key):
        self.rules.wait_while(f"hold_{self.name}")
        return self.inner.get(key)

    def put(self, key, value):
        self.rules.wait_while(f"hold_{self.name}")
        if self.rules[f"full_{self.name}"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        if field := self.rules[f"blank_in_{self.name}"]:
            page = bytearray(unseal(key, value, self.worker.runner.pool.data.shape[1]))
            start, stop = field_bytes(self.worker.runner, field)
            page[start:stop] = bytes(stop - start)
            value = seal(key, bytes(page))
        self.inner.put(key, value)


def run(folder, arguments):
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    rules, load, open_transport, open_stores = Rules(folder), Rank.load, Rank.open_transport, Worker.open_stores
    Rank.load = lambda self, *args: watch(load(self, *args), rules)
    Rank.open_transport = lambda self, *args: FaultyTransport(open_transport(self, *args), self.runner, rules)
    Worker.open_stores = lambda self: {n: FaultyStore(s, n, self, rules) for n, s in open_stores(self).items()}
    sys.argv = ["kvbaton", *arguments]
    cli.main()
