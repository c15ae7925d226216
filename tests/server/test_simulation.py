"""The cluster's logic under seeded faults, and proof that the simulator would notice a bug."""

import re
from collections import Counter

import pytest
from msgspec.structs import replace

from kvbaton.engine.cache import layout
from kvbaton.engine.runner import ends as runner_ends
from kvbaton.engine.scheduler import queues
from kvbaton.engine.scheduler.end_keeper import EndKeeper
from kvbaton.engine.scheduler.sequence import Counts, Order
from kvbaton.engine.scheduler.slots import SequenceSlots
from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.protocol.messages import Floor, FloorStatus, Grant, Outputs, PagesWritten, Trial
from kvbaton.server.router.admin_sync import AdminSync
from kvbaton.server.worker.cache_contents import CacheContents
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.groups import OtherGroups
from kvbaton.server.worker.handoff import receiver, sender
from kvbaton.server.worker.trials import Trials
from tests.support.simulated_ends import EndsWorld
from tests.support.simulated_groups import GroupsWorld
from tests.support.simulated_model import FIELDS, POISON
from tests.support.simulated_processes import FAULTS_END, NEVER
from tests.support.simulated_worker import Worker
from tests.support.simulator import World, simulate


def test_every_seed_ends_exact_and_clean():
    seen = Counter()
    for seed in range(600):
        world = simulate(seed)
        seen.update(culprits=world.culprits, restarts=world.restarts, page_copies=world.page_copies)
        seen.update(updates=world.updates, aborted=world.aborted, rolls=world.rolls, full_pipelines=world.deepest == 3)
        seen.update(pages_replaced=world.pages_replaced, empty_plans=world.empty_plans)
        seen.update(turns=world.turns_checked, refused=world.refused, displaced=world.displaced)
        seen.update(interruptions=world.interruptions, gaps=world.gaps_mended)
        admin = world.administrator
        seen.update(pauses=admin.num_pauses, aborted_elsewhere=admin.num_aborted_elsewhere)
        for router in world.routers:
            seen += router.dispatcher.counters
        for worker in world.workers():
            seen.update(worker.core.metrics())
    paths = "num_retractions num_migrations kv_checksum_failures kv_transfer_failures"
    paths += " recomputed_tokens host_hits store_hits role_switches"
    paths += " kv_fetches kv_fetch_misses kv_fetch_failures"
    assert all(seen[f"{path}_total"] > 10 for path in paths.split()), seen
    assert seen["culprits"] > 10 and seen["restarts"] > 0 and seen["page_copies"] > 100
    assert seen["pages_replaced"] > 10 and seen["empty_plans"] > 100
    assert all(seen[name] > 10 for name in ("turns", "refused", "displaced", "interruptions", "gaps")), seen
    assert seen["pauses"] > 50 and seen["aborted_elsewhere"] > 10
    assert seen["updates"] > 100 and seen["aborted"] > 0 and seen["rolls"] > 10 and seen["full_pipelines"] > 100


def test_so_does_every_seed_with_data_parallel_groups():
    worlds = [simulate(seed, GroupsWorld) for seed in range(200)]
    assert all(sum(getattr(world, name) for world in worlds) > 10 for name in ("empty_steps", "updates", "culprits"))


def test_so_does_every_seed_with_large_pages_and_their_ends():
    worlds = [simulate(seed, EndsWorld) for seed in range(160)]
    paths = "ends_checked ends_fetched ends_loaded ends_dropped parts_written"
    assert all(sum(getattr(world, name) for world in worlds) > 4 for name in paths.split())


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


class GrantOmitsHolders(World):
    def post(self, sender, to, message):
        super().post(sender, to, replace(message, holders=[]) if isinstance(message, Grant) else message)


class GrantOmitsPriority(World):
    def post(self, sender, to, message):
        super().post(sender, to, replace(message, priority=0) if isinstance(message, Grant) else message)


class FetchAsksForTheNextPages(World):
    """The checksums agree, since each covers the page that was really sent."""

    def post(self, sender, to, message):
        if isinstance(message, Grant):
            message = replace(message, keys=message.keys[1:] + message.keys[:1])
        super().post(sender, to, message)


class HandOffOmitsItsCounts(World):
    def post(self, sender, to, message):
        super().post(sender, to, replace(message, counts=Counts()) if isinstance(message, PagesWritten) else message)


class CulpritComesLate(World):
    """A worker crashes with a request, and the culprit arrives in the first trial. Chance alone seldom does that."""

    def __init__(self, seed):
        super().__init__(seed)
        self.has_crashed, self.has_culprit, self.poisoned = False, self.poisoned, True

    def post(self, sender, to, message):
        if isinstance(message, Outputs) and not self.has_crashed:
            self.has_crashed = True
            sender.later(0.005, sender.die)
        if isinstance(message, Trial) and not self.has_culprit:
            self.has_culprit = True
            self.request([POISON, 1], spread=0, n=1, earliest=0)
        super().post(sender, to, message)


def first_failure(world=World, only=lambda world: True):
    """`only` saves the time of the seeds that could not show the bug."""
    with pytest.raises(AssertionError, match=r"seed \d+") as failure:
        for seed in range(600):
            if only(world(seed)):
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
        (GrantOmitsHolders, "computed its history again"),
        (GrantOmitsPriority, "a priority was lost"),
        (FetchAsksForTheNextPages, "read a wrong latent"),
        (HandOffOmitsItsCounts, "the counts are untrue"),
    ],
)
def test_a_planted_bug_is_caught(world, symptom):
    assert re.search(symptom, first_failure(world))


@pytest.mark.parametrize(
    ("owner", "name", "bug", "symptom"),
    [
        (runner_ends, "take_back_answers", lambda *_, **__: None, "read a wrong carry|depends on its path"),
        (layout, "SPARE_RING_SLOTS", 8, "read a wrong input"),
        (sender.PageSender, "_write_once_trimmed", sender.PageSender._write, "depends on its path|changed while"),
        (CacheContents, "num_at_hand", lambda self, seq: seq.num_computed, "computed its history again"),
        (EndKeeper, "on_trimmed", lambda self, page: self.untrimmed.pop(page), "stuck"),
    ],
    ids=["a late carry", "a ring trimmed too far", "sent untrimmed", "never offered", "never released"],
)
def test_a_bug_in_keeping_ends_is_caught(monkeypatch, owner, name, bug, symptom):
    monkeypatch.setattr(owner, name, bug)
    assert re.search(symptom, first_failure(EndsWorld, only=lambda world: world.calm))


def test_a_plan_that_only_appends_pages_is_caught(monkeypatch):
    monkeypatch.setattr(SequenceSlots, "on_pages_replaced", lambda self, seq, first_index: None)
    assert re.search("read a wrong|writer", first_failure())


def test_an_empty_plan_that_loses_freed_slots_is_caught(monkeypatch):
    write_plan = SequenceSlots.write_plan

    def forgetful(self, scheduled):
        if not scheduled:
            self._freed_since_last_plan = []
        return write_plan(self, scheduled)

    monkeypatch.setattr(SequenceSlots, "write_plan", forgetful)
    assert "a freed slot was lost" in first_failure()


def test_freeing_an_abandoned_grant_at_once_is_caught(monkeypatch):
    def abandon(self, transfer):
        transfer.seq = None
        if not transfer.verifying:
            self._close(transfer)

    monkeypatch.setattr(receiver.PageReceiver, "_abandon", abandon)
    assert "writer" in first_failure()


def test_freeing_an_abandoned_fetch_at_once_is_caught(monkeypatch):
    """A holder has nothing to compute, but its write may be on the way all the same."""
    abandon = receiver.PageReceiver._abandon

    def hasty(self, transfer):
        abandon(self, transfer)
        if transfer.grant.is_fetch and not transfer.verifying:
            self._close(transfer)

    monkeypatch.setattr(receiver.PageReceiver, "_abandon", hasty)
    assert "writer" in first_failure()


def test_taking_the_pages_of_a_transfer_for_an_urgent_request_at_once_is_caught(monkeypatch):
    def hasty(self, seq):
        for transfer in list(self.transfers.values()):
            if transfer.seq is seq and not transfer.verifying:
                self._close(transfer)

    monkeypatch.setattr(receiver.PageReceiver, "interrupt", hasty)
    assert "writer" in first_failure()


def test_retracting_by_arrival_alone_is_caught(monkeypatch):
    monkeypatch.setattr(queues, "Order", lambda suspicion, priority, *rest: Order(suspicion, 0, *rest))
    assert "a less urgent sequence was spared" in first_failure(only=lambda world: world.has_priorities)


def test_a_holder_that_overlooks_its_host_tier_is_caught(monkeypatch):
    monkeypatch.setattr(sender.PageSender, "_restore", lambda self, transfer: False)
    failure = first_failure(only=lambda world: world.healthy)
    assert re.search("kept its pages back|computed its history again", failure)


def test_not_reporting_what_the_host_tier_has_lost_is_caught(monkeypatch):
    monkeypatch.setattr(CacheContents, "remove_from_host", lambda self, keys: None)
    assert "stuck: 0 requests" in first_failure()


def test_not_waiting_for_a_broken_write_is_caught(monkeypatch):
    monkeypatch.setattr(receiver, "LATE_WRITE_WINDOW_S", 0)
    assert "writer" in first_failure()


def test_trying_a_suspect_beside_newcomers_is_caught(monkeypatch):
    barred = Trials.barred
    monkeypatch.setattr(Trials, "barred", lambda self: barred(self) & self._suspects.keys())
    monkeypatch.setattr(Trials, "on_step_planned", lambda self: setattr(self, "_quiet_for", self._floor.serial))
    assert "an innocent request was blamed" in first_failure(CulpritComesLate)


def test_a_culprit_that_arrives_during_anothers_trial_fails_alone():
    assert sum(simulate(seed, CulpritComesLate).culprits for seed in range(100)) > 30


def test_trying_suspects_in_two_groups_at_once_is_caught(monkeypatch):
    def floor_statuses(self):
        """Each group has the floor whenever it wants it."""
        own = self._floor_status
        floor = Floor(own.done_with + 1, own.group if own.wants_floor or own.floor.is_quiet else None, own.wants_floor)
        return [FloorStatus(floor=floor)] if own.group else []

    monkeypatch.setattr(OtherGroups, "floor_statuses", property(floor_statuses))
    assert "an innocent request was blamed" in first_failure(GroupsWorld, only=lambda world: world.poisoned)


def test_a_pause_that_one_router_keeps_to_itself_is_caught(monkeypatch):
    monkeypatch.setattr(AdminSync, "pause_is_done", lambda self, pause: True)
    assert "submitted during a pause" in first_failure()


def test_an_abort_that_another_router_ignores_is_caught(monkeypatch):
    monkeypatch.setattr(AdminSync, "abort_is_done", lambda self, abort: True)
    assert "an aborted request goes on" in first_failure()


class Firewalled(World):
    """From the first write on, and for 12 s, every prefill worker seems to refuse its decode workers' connections.

    Its write takes 6 s, which is longer than a dead writer's bytes could still be on the wire.
    """

    first_write = None

    def __init__(self, seed):
        super().__init__(seed)
        self.faulty = False  # a writer that is frozen too is lost to the bootstrap service, and passes for dead

    def targets(self, write):
        self.first_write = self.first_write or self.now
        return write.targets

    def write_seconds(self):
        may_die = self.poisoned or self.rolls
        return 6 if self.now == self.first_write and not may_die else super().write_seconds()

    def refuses(self, sender, target):
        is_walled_off = self.first_write and self.now < self.first_write + 12 and isinstance(target, Worker)
        return target.dead or (is_walled_off and isinstance(sender, Worker))

    def strike(self):
        pass

    calm = False


def test_a_live_writer_behind_a_firewall_keeps_its_pages(monkeypatch):
    for seed in range(60):
        simulate(seed, Firewalled)
    monkeypatch.setattr(WorkerRegistry, "_is_lost", lambda self, id: True)
    assert "writer" in first_failure(Firewalled)


class StepsOutlastAnUpdate(GroupsWorld):
    """An update that needs the old weights' room does not wait for their requests, but must for their step."""

    def start_worker(self, role, small=False):
        self.drain_timeout = 0.1
        super().start_worker(role, small)

    def step_seconds(self):
        return 3 if self.now < FAULTS_END else super().step_seconds()


def test_dropping_weights_that_another_group_runs_on_is_caught(monkeypatch):
    monkeypatch.setattr(OtherGroups, "weights_ids_in_use", property(lambda self: self._own_weights_ids_in_use()))
    failure = first_failure(StepsOutlastAnUpdate, only=lambda world: world.changes_weights)
    assert "its weights were dropped" in failure
    monkeypatch.undo()
    simulate(int(re.match(r"seed (\d+)", failure)[1]), StepsOutlastAnUpdate)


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
