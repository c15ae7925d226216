"""Copies a simulated worker's pages: to its peers, and to and from its host tier and the store."""

from functools import partial

from kvbaton.engine.cache.ends import is_end
from kvbaton.server.protocol.timeouts import TRANSPORT_TIMEOUT_S
from kvbaton.server.worker import events
from tests.support.simulated_processes import NEVER


class Copies:
    def __init__(self, worker):
        self.worker, self.world, self.memory = worker, worker.world, worker.memory
        self.loads, self.saving = {}, 0
        self.host, self.host_limit = {}, self.world.rng.choice([0, 3, 999]) if self.world.faulty else 999

    def checksums(self, pages, labels):
        return [hash((frozenset(self.memory[page].items()), label)) for page, label in zip(pages, labels, strict=True)]

    def check_pure(self, page, key):
        """An end has the same content under its key, on whichever worker and path it was made."""
        if key and is_end(key):
            content = self.memory[page]
            assert self.world.ends.setdefault(key, dict(content)) == content, "an end depends on its path"

    def trim(self, command):
        def finish():
            assert self.worker.allocator.ref_counts[command.page], "a page was freed before it was trimmed"
            assert command.page not in self.worker.writers, "a page was trimmed under a writer"
            self.memory.trim(command.page, command.num_tokens)
            self.check_pure(command.page, self.worker.allocator.key_of(command.page))
            self.worker.handle(events.PageTrimmed(command.page))

        self.worker.later(self.world.delay(0.03), finish)

    def write(self, command):
        world, target = self.world, self.world.processes[command.descriptor.decode()]
        sums, targets = self.checksums(command.sources, command.labels), world.targets(command)
        is_last_part = command.part.stop == self.worker.core.state.page_bytes
        world.parts_written += not is_last_part
        broken = world.unlucky(world.write_failures)
        if not target.dead:
            target.claim(targets, command)
            target.check_holds()

        def report(checksums):
            self.worker.later(
                world.delay(0.002),
                partial(self.worker.handle, events.WriteDone(command.peer_id, command.grant_id, checksums)),
            )

        def land(pages):
            for page, content in zip(targets, pages, strict=True):
                target.memory[page] = content | {"flipped": 1} if world.unlucky(world.write_failures / 4) else content
            target.unclaim(command)

        def read():
            """The bytes leave while the writer is awake, and land while the target is."""
            if self.worker.thaws == NEVER:
                return None
            if world.now < self.worker.thaws and not self.worker.dead:
                return world.at(min(self.worker.thaws, world.now + 0.1), read)
            if not self.worker.dead:
                assert sums == self.checksums(command.sources, command.labels), "a page changed while being sent"
                self.check_pure(command.sources[-1], self.worker.allocator.key_of(command.sources[-1]))
            pages = [world.transferred(self.memory[page]) if is_last_part else {"torn": 1} for page in command.sources]
            if broken or self.worker.dead or target.dead:
                report(None)
                target.later(world.rng.uniform(0, TRANSPORT_TIMEOUT_S), partial(land, pages))
            elif target.thaws == NEVER:
                if not target.takes_packets:  # or else the transport sees nothing wrong, and waits for ever
                    self.worker.later(TRANSPORT_TIMEOUT_S, partial(report, None))
            elif world.now < target.thaws:
                world.at(target.thaws, read)
            else:
                land(pages)
                report(sums if is_last_part else [0])

        world.at(world.now + world.write_seconds(), read)

    def take_checksums(self, command):
        def finish():
            assert all(self.worker.allocator.ref_counts[page] for page in command.pages), (
                "a page was freed while being read"
            )
            self.worker.handle(events.ChecksumsDone(command.grant_id, self.checksums(command.pages, command.labels)))

        self.worker.later(self.world.delay(0.01), finish)

    def save(self, command):
        before = [dict(self.memory[page]) for page, _ in command.pages]
        self.saving += 1

        def finish():
            assert before == [self.memory[page] for page, _ in command.pages], "a page changed before it was saved"
            for page, key in command.pages:
                self.check_pure(page, key)
            lost = []
            if command.tier == "host":
                self.host |= {key: self.world.offloaded(self.memory[page]) for page, key in command.pages}
                lost = list(self.host)[: -self.host_limit]
                for key in lost:
                    del self.host[key]
            else:
                self.world.store |= {key: self.world.stored(self.memory[page]) for page, key in command.pages}
            self.saving -= 1
            self.worker.handle(events.PagesSaved(command.save_id, lost))

        self.worker.later(self.world.delay(0.01), finish)

    def load(self, command):
        self.loads[command.load_id] = command
        self.worker.claim([page for page, _ in command.pages], command)
        source, entries = self.host if command.tier == "host" else self.world.store, list(command.pages)

        slowness = self.world.store_slowness if command.tier == "store" else 0

        def next_page():
            nonlocal source
            if command.tier == "host":
                if self.saving:
                    return self.worker.later(0.005, next_page)
                source = self.host
            if command.load_id in self.loads:
                page, key = entries.pop(0)
                if key in source:
                    self.memory[page] = dict(source[key])
                    del self.worker.writers[page]
                    self.world.ends_loaded += is_end(key)
                    if entries:
                        self.worker.later(slowness + self.world.delay(0.005), next_page)
                self.worker.handle(events.PageLoaded(command.load_id, key in source))

        self.worker.later(slowness + self.world.delay(0.005), next_page)

    def end_load(self, command):
        load = self.loads.pop(command.load_id)

        def finish():
            self.worker.unclaim(load)
            self.worker.handle(events.LoadEnded(command.load_id))

        self.worker.later(self.world.delay(0.002), finish)
