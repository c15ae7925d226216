"""Simulated workers whose caches are full, and which report them with the real `CacheReporter`."""

import random
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from benchmarks.scale.simulated_workers import PAGE_SIZE, TOKENS, WEIGHTS, SimulatedWorker
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.server.protocol import messages
from kvbaton.server.worker.cache_reports import CacheReporter
from kvbaton.server.worker.commands import Send
from kvbaton.server.worker.state import WorkerState


class CachingWorker(SimulatedWorker):
    """Ends each stream at its `max_tokens`, and evicts a page for each page that it stores.

    It sends a router all that a real worker would: a batch of keys at a first token, at an answer's
    end and at each poll, and its metrics whenever its load changes.
    """

    def __init__(
        self,
        id: str,
        role: messages.Role,
        bootstrap: str,
        *,
        num_pages: int,
        fleet: dict[str, "CachingWorker"],
    ) -> None:
        super().__init__(id, role, bootstrap)
        fleet[id] = self
        self._fleet = fleet
        config = SchedulerConfig(num_pages=1, page_size=PAGE_SIZE, chunk_size=1, max_running=1)
        self._state = WorkerState(Scheduler(config), 1, 1, b"")
        self._reporter = CacheReporter(self._state)
        self._sequences: dict[str, Sequence] = {}
        rng = random.Random(id)
        self._keys = deque(rng.randbytes(20) for _ in range(num_pages))
        for key in self._keys:
            self._reporter.on_stored(key)

    def step(self) -> int:
        outputs = []
        for id, seq in list(self._sequences.items()):
            seq.tokens += TOKENS
            if seq.num_cacheable % PAGE_SIZE == 0:
                self._store([seq.page_key(seq.num_cacheable // PAGE_SIZE - 1)])
            outputs.append(messages.Output(id, self.next_serials[id], TOKENS, finish_reason=seq.finish_reason))
            self.next_serials[id] += 1
            if seq.finish_reason:
                del self._sequences[id], self.next_serials[id]
                self._reporter.on_answer_ended(seq)
                self._report()
        if outputs:
            self._send(messages.Outputs(outputs))
        return len(outputs)

    def _on_poll(self, fields: dict[str, Any]) -> None:
        poll = msgspec.convert(fields, messages.Poll)
        report = self._new_report()
        report.cache_serial = self._reporter.on_poll("router", poll)
        self._send_commands()
        self._send(report)

    def _on_submit(self, fields: dict[str, Any]) -> None:
        super()._on_submit(fields)
        submit = msgspec.convert(fields, messages.Submit)
        (choice,) = submit.choices
        seq = self._state.scheduler.new_sequence(
            choice.id, submit.prompt, len(submit.prompt), submit.params, WEIGHTS.weights_id, submit.salt
        )
        self._sequences[seq.id] = seq
        for worker in self._fleet[choice.prefills[0].id], self:
            worker._report()  # the sequence waits,
            worker._store(seq.prompt_keys)
            worker._report()  # and then it runs

    def _store(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._reporter.on_removed(self._keys.popleft())
            self._keys.append(key)
            self._reporter.on_stored(key)

    def _report(self) -> None:
        self._reporter.flush()
        self._send_commands()
        self.send_metrics()

    def _send_commands(self) -> None:
        for command in self._state.take_commands():
            assert isinstance(command, Send)
            self._send(command.message)
