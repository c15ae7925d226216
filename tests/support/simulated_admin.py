"""The simulator's administrator, who pauses the deployment and aborts requests through any of its routers."""

from dataclasses import dataclass
from functools import partial

ADMIN_REASON = "an administrator aborted it"


@dataclass
class Abort:
    prefix: str
    done_at: float | None = None
    absent_ids: frozenset = frozenset()  # routers that the bootstrap service had lost, and which may obey late


class Administrator:
    def __init__(self, world):
        self.world, self.aborts = world, []
        self.paused_but_for = None  # while a pause is confirmed, the routers that were absent then
        self.num_pauses = self.num_aborted_elsewhere = 0

    def check_submit(self, router):
        """A router that starts together with the bootstrap service hears of a pause only from a worker that knows."""
        is_excused = router.id in (self.paused_but_for or ()) or (router.is_successor and self.world.lost_bootstrap)
        assert self.paused_but_for is None or is_excused, "a request was submitted during a pause"

    def check_aborted(self, routed, router):
        assert any(
            routed.rid.startswith(abort.prefix)
            and (abort.done_at is None or abort.done_at >= routed.submitted_at or router.id in abort.absent_ids)
            for abort in self.aborts
        ), "a request was aborted that no order was for"

    def pause(self, seconds):
        def on_paused(router):
            self.paused_but_for = self.absent_ids(router)
            self.num_pauses += 1
            if self.world.faulty and self.world.rng.random() < 0.5:
                self.world.restart_router(self.world.rng.choice(self.world.routers))
            self.world.at(self.world.now + seconds, resume)

        def resume():
            self.paused_but_for = None
            self.set_paused(False, then=on_resumed)

        def on_resumed(router):
            self.world.unfinished -= 1

        self.set_paused(True, then=on_paused)

    def set_paused(self, is_paused, then):
        """Tries again, as a client would, if its router dies or had not heard of the latest pause."""
        router, again = self.world.rng.choice(self.world.routers), partial(self.set_paused, is_paused, then)
        if not router.admin_sync.knows_the_routers or self.world.now < router.thaws:
            return self.world.at(self.world.now + 0.1, again)
        pause = router.admin_sync.set_paused(is_paused, self.world.now)

        def on_done():
            return then(router) if router.dispatcher.is_paused == is_paused else again()

        self.ask_until(router, partial(router.admin_sync.pause_is_done, pause), on_done, on_death=again)

    def abort(self, prefix):
        world, router = self.world, self.world.rng.choice(self.world.routers)
        if world.now < router.thaws:
            return world.at(router.thaws, partial(self.abort, prefix))
        self.aborts.append(abort := Abort(prefix))
        running = [(each, seq) for each in world.routers for seq in each.dispatcher.sequences]
        given = router.admin_sync.abort(prefix, ADMIN_REASON)

        def on_done():
            given.is_awaited = False
            abort.done_at, abort.absent_ids = world.now, self.absent_ids(router)
            self.num_aborted_elsewhere += sum(given.num_aborted.values()) - given.num_aborted[router.id]
            for each, seq in running:
                if seq.rid.startswith(prefix) and not each.dead and each.id not in abort.absent_ids:
                    assert seq not in each.dispatcher.sequences, "an aborted request goes on"
            end()

        def end():
            world.unfinished -= 1

        self.ask_until(router, partial(router.admin_sync.abort_is_done, given), on_done, on_death=end)

    def absent_ids(self, router):
        """Without faults, no router is."""
        absent = {each.id for each in self.world.routers} - router.admin_sync._routers.keys()
        return frozenset(absent if self.world.faulty else ())

    def ask_until(self, router, is_done, then, on_death):
        if router.dead:
            return on_death()
        if self.world.now >= router.thaws:
            if is_done():
                return then()
            router.send_heartbeat()
        self.world.at(self.world.now + 0.1, partial(self.ask_until, router, is_done, then, on_death))
