"""The cluster's logic under seeded faults, and proof that the simulator would notice a bug."""

import re
from collections import Counter

import pytest

from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.groups import OtherGroups
from kvbaton.server.worker.handoff import receiver, sender
from tests.support.simulated_groups import GroupsWorld
from tests.support.simulated_processes import FIELDS, NEVER
from tests.support.simulator import World, simulate


def test_every_seed_ends_exact_and_clean():
    seen = Counter()
    for seed in range(600):
        world = simulate(seed)
        seen.update(culprits=world.culprits, restarts=world.restarts, page_copies=world.page_copies)
        seen.update(updates=world.updates, aborted=world.aborted, rolls=world.rolls, full_pipelines=world.deepest == 3)
        for router in world.routers:
            seen += router.dispatcher.counters
        for worker in world.workers():
            seen.update(worker.core.metrics())
    paths = "num_retractions num_migrations kv_checksum_failures kv_transfer_failures"
    paths += " recomputed_tokens host_hits store_hits role_switches"
    assert all(seen[f"{path}_total"] > 10 for path in paths.split()), seen
    assert seen["culprits"] > 10 and seen["restarts"] > 0 and seen["page_copies"] > 100
    assert seen["updates"] > 100 and seen["aborted"] > 0 and seen["rolls"] > 10 and seen["full_pipelines"] > 100


def test_so_does_every_seed_with_data_parallel_groups():
    worlds = [simulate(seed, GroupsWorld) for seed in range(200)]
    simulate(13852, GroupsWorld)  # a router first hears of a group after another of that worker has died
    assert all(sum(getattr(world, name) for world in worlds) > 10 for name in ("empty_steps", "updates", "culprits"))


def without(page, field):
    return {key: value for key, value in page.items() if key[0] != field}


class TransferOmitsMtpIndex(World):
    def transferred(self, page):
        return without(page, "mtp_index")


class RetractionOmitsIndex(World):
    def offloaded(self, page):
        return without(page, "index")


class DestinationsShift(World):
    def targets(self, write):
        return write.targets[1:] + write.targets[:1]


class PrefillSkipsDraftModel(World):
    def fields_written(self, worker):
        return FIELDS[:-1] if worker.role == "prefill" else FIELDS


class StoreOmitsMtpLayer(World):
    def stored(self, page):
        return without(page, "mtp_index")


def first_failure(world=World):
    with pytest.raises(AssertionError, match=r"seed \d+") as failure:
        for seed in range(600):
            simulate(seed, world)
    return str(failure.value)


@pytest.mark.parametrize(
    ("world", "symptom"),
    [
        (TransferOmitsMtpIndex, "recomputed|a healthy transfer failed"),
        (RetractionOmitsIndex, "read a wrong index"),
        (DestinationsShift, "recomputed|a healthy transfer failed"),
        (PrefillSkipsDraftModel, "read a wrong draft"),
        (StoreOmitsMtpLayer, "read a wrong mtp_index"),
    ],
)
def test_a_planted_bug_is_caught(world, symptom):
    assert re.search(symptom, first_failure(world))


def test_freeing_an_abandoned_grant_at_once_is_caught(monkeypatch):
    def abandon(self, transfer):
        transfer.seq = None
        if not transfer.verifying:
            self._close(transfer)

    monkeypatch.setattr(receiver.PageReceiver, "_abandon", abandon)
    assert "writer" in first_failure()


def test_not_waiting_for_a_broken_write_is_caught(monkeypatch):
    monkeypatch.setattr(receiver, "LATE_WRITE_WINDOW_S", 0)
    assert "writer" in first_failure()


def test_trying_all_the_suspects_together_is_caught(monkeypatch):
    submit = Dispatcher.submit

    def submit_at_once(self, seq):
        self._on_trial.clear()
        submit(self, seq)

    monkeypatch.setattr(Dispatcher, "submit", submit_at_once)
    assert "an innocent request was blamed" in first_failure()


def test_taking_a_workers_groups_to_die_apart_is_caught(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_dying_with", lambda self, worker: [worker])
    assert "an innocent request was blamed" in first_failure(GroupsWorld)


def test_dropping_weights_that_another_group_runs_on_is_caught(monkeypatch):
    monkeypatch.setattr(OtherGroups, "root_keys_in_use", property(lambda self: self._own_root_keys_in_use()))
    assert "its weights were dropped" in first_failure(GroupsWorld)


def test_keeping_a_sequence_that_no_longer_fits_is_caught(monkeypatch):
    monkeypatch.setattr(WorkerCore, "_lasting_capacity", lambda self: 1000)
    assert "stuck" in first_failure()


def test_never_leaving_quarantine_is_caught(monkeypatch):
    monkeypatch.setattr(WorkerCore, "needs_restart", False)
    assert "stuck: 0 requests" in first_failure()


class DecodeFreezesUnderAWrite(World):
    """For good, at the first write. Chance alone brings this about once in thousands of seeds."""

    def targets(self, write):
        victim = self.processes[write.peer_id]
        if self.faulty and not victim.dead and all(process.thaws != NEVER for process in self.processes.values()):
            victim.thaws, victim.takes_packets = NEVER, True
            self.replace(victim)
        return write.targets


def test_overlooking_the_pages_that_a_frozen_decode_worker_pins_is_caught(monkeypatch):
    assert sum(simulate(seed, DecodeFreezesUnderAWrite).restarts for seed in range(60))
    monkeypatch.setattr(sender.PageSender, "num_quarantined", lambda self, for_at_least_s: 0)
    assert "stuck" in first_failure(DecodeFreezesUnderAWrite)
