"""Runs a kvbaton command with its runner, transport and stores wrapped, to watch them and to make them misbehave.

A test steers the process through `rules.json` in its folder, and reads `trace.jsonl` there.
"""

import ctypes
import errno
import json
import os
import signal
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from kvbaton.cli import main as cli
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.server.router import dispatcher
from kvbaton.server.worker import core, executor, process
from kvbaton.server.worker.ranks import group, local, startup
from kvbaton.transport.base import Range
from kvbaton.transport.storage.stores import decode_object, encode_object
from kvbaton.transport.storage.tiers import HostTier
from tests.support import forced, tiny


class Rules:
    def __init__(self, folder):
        self.folder, self.calls, self.runner = folder, {}, None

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


class PageDigests:
    """Of whole pages' raw bytes, and of the committed slots of a partial one. Its rings may hold rejected drafts."""

    def __init__(self, pool, page_size):
        self.data, self.page_size = pool.data.numpy(), page_size
        self.by_token = [
            field.view(torch.uint8).numpy()
            for name, field in pool.fields.items()
            if field.shape[1] == page_size or name.endswith("carry")
        ]

    def of(self, pages, tokens):
        num_whole, used = divmod(tokens, self.page_size)
        digests = [zlib.crc32(self.data[page]) for page in pages[:num_whole]]
        if used:
            digests.append(zlib.crc32(b"".join(field[pages[num_whole], :used].tobytes() for field in self.by_token)))
        return digests


def watch(runner, rules):
    step, prepare, append_result = runner.step, runner._prepare, SequenceStep.append_result
    trace = (rules.folder / "trace.jsonl").open("a", buffering=1)
    digests = PageDigests(runner.pool, runner.page_size)
    rules.runner = runner
    tiny.poison(runner.pool)
    runner.sampler.sample = forced.ForcedSampler(runner, forced.Script(rules.folder.parent))

    def watched_step(plan):
        time.sleep(rules["step_delay"] or 0)
        rules.wait_while("hold_steps")
        core.QUARANTINE_RESTART_S = rules["quarantine_restart_s"] or core.QUARANTINE_RESTART_S
        return step(plan)

    def watched_prepare(plan):
        launched = prepare(plan)
        if any(part.seq.tokens[0] == rules["fatal_token"] for part in launched.parts):
            os.kill(os.getpid(), signal.SIGKILL)
        return launched

    def watched_append_result(part):
        """This runs before the ranks' barrier. After that, the leader may free a page that a follower still reads."""
        append_result(part)
        seq, result = part.seq, part.result
        if name := rules["damage"]:
            runner.pool.fields[name].view(torch.uint8)[seq.pages] = 0
        if part.samples and not rules["untraced"]:
            pages = digests.of(seq.pages, part.start + len(result.tokens))
            trace.write(json.dumps([seq.params.seed, part.start, result.drafts, pages]) + "\n")

    runner.step, runner._prepare = watched_step, watched_prepare
    SequenceStep.append_result = watched_append_result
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

    def ping(self):
        if self.rules["hold_ucx_thread"]:
            self.inner._jobs.put(partial(self.rules.wait_while, "hold_ucx_thread"))
        return self.inner.ping()

    def write(self, peer, ranges):
        return self.thread.submit(self._write, peer, ranges)

    def _write(self, peer, ranges):
        rules = self.rules
        rules.wait_while("hold_writes")
        if rules.due("freeze_at_write"):
            rules.reached("freeze_at_write")
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)  # this thread first, or it might write still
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
        with (rules.folder / "bytes_written").open("a") as file:
            print(sum(each.size for each in ranges), file=file)
        if rules.due("flip_write"):
            source, target, size = ranges[-1]
            page = self.runner.pool.data.flatten()[source : source + size]
            other = int((page != page[0]).nonzero()[0])
            self.inner.write(peer, [Range(source + other, target, 1)]).result()


def blank(runner, page, name):
    start, stop = field_bytes(runner, name)
    page[start:stop] = 0


class FaultyStore:
    def __init__(self, inner, rules):
        self.inner, self.rules = inner, rules

    def _wait_or_break(self):
        self.rules.wait_while("hold_store")
        if self.rules["broken_store"]:
            raise KeyError("not an OSError")

    def get(self, key):
        self._wait_or_break()
        return self.inner.get(key)

    def put(self, key, value):
        self._wait_or_break()
        if self.rules["full_store"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        if field := self.rules["blank_in_store"]:
            runner = self.rules.runner
            page = np.array(decode_object(key, value, runner.pool.data.shape[1]))
            blank(runner, page, field)
            value = encode_object(key, page.tobytes())
        self.inner.put(key, value)


class FaultyHostTier(HostTier):
    def __init__(self, rules, *arguments):
        super().__init__(*arguments)
        self.rules = rules

    def _save(self, page, key):
        if field := self.rules["blank_in_host"]:  # the page has been evicted, so only its copy is read again
            blank(self.rules.runner, self._pool[page], field)
        super()._save(page, key)


def hold(owner, name, rules, rule):
    """Calls of that function wait while the rule is set."""
    function = getattr(owner, name)
    setattr(owner, name, lambda *arguments: rules.wait_while(rule) or function(*arguments))


def enter_network(path):
    with open(path) as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def run(folder, arguments, network=None):
    if network:
        enter_network(network)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    rules = Rules(folder)
    load_runner, open_transport, open_store = startup.load_runner, startup.open_transport, process.open_store
    startup.load_runner = lambda *args, **kwargs: watch(load_runner(*args, **kwargs), rules)
    startup.open_transport = lambda options, runner: FaultyTransport(open_transport(options, runner), runner, rules)
    process.open_store = lambda *args: FaultyStore(open_store(*args), rules)
    executor.HostTier = partial(FaultyHostTier, rules)
    hold(local, "page_checksums", rules, "hold_checksums")
    hold(local.LocalRank, "_move_bytes", rules, "hold_broadcasts")
    hold(group.RankGroup, "load_weights", rules, "hold_loads")
    os.environ |= rules["environment"] or {}
    dispatcher.NO_WORKER_TIMEOUT_S = rules["no_worker_timeout_s"] or dispatcher.NO_WORKER_TIMEOUT_S
    sys.argv = ["kvbaton", *arguments]
    cli.main()
