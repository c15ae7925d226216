"""Makes a pause or an abort take effect on every router. It does no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.server.protocol.admin_state import AbortCommand, AbortStatus, Pause, RouterStatus
from kvbaton.server.protocol.messages import Heartbeat, Members
from kvbaton.server.protocol.timeouts import NO_WORKER_TIMEOUT_S
from kvbaton.server.router.dispatcher import Dispatcher

# A router that returns within this time still gets the aborts that it missed.
_ABSENCE_S = NO_WORKER_TIMEOUT_S


@dataclass
class GivenAbort:
    number: int
    name: str
    reason: str
    router_ids: set[str]  # the routers that must obey it
    # Each router that has obeyed ended this many sequences.
    num_aborted: dict[str, int] = field(default_factory=dict)
    # While the administrator waits, the abort also applies to any router that turns up.
    is_awaited: bool = True


class AdminSync:
    """Passes this router's pauses and aborts to the other routers, and obeys theirs.

    A pause or an abort is obeyed here at once. It is *done* when the bootstrap service has seen it,
    and every router that the service lists has obeyed it. So an abort never ends a request that is
    sent after the abort is done.
    """

    def __init__(self, router_id: str, dispatcher: Dispatcher, clock: Callable[[], float]) -> None:
        self._id = router_id
        self._dispatcher = dispatcher
        self._clock = clock
        self._routers: dict[str, RouterStatus] = {}  # as the bootstrap service last listed them
        self._last_listed: dict[str, float] = {}
        self._given: list[GivenAbort] = []
        self._num_given = 0
        self._last_obeyed: dict[str, int] = {}  # the number of each router's latest abort
        self._num_aborted: dict[str, dict[int, int]] = {}

    @property
    def knows_the_routers(self) -> bool:
        """Until this router knows the other routers, it may not know of the latest pause either."""
        return bool(self._routers)

    def heartbeat(self) -> Heartbeat:
        unfinished = []
        for abort in self._given:
            router_ids = tuple(sorted(self._yet_to_obey(abort)))
            if router_ids:
                unfinished.append(AbortCommand(abort.number, abort.name, abort.reason, router_ids))
        aborts = AbortStatus(self._num_given, tuple(unfinished), dict(self._num_aborted))
        return Heartbeat(ledger=self._dispatcher.ledger, pause=self._dispatcher.pause, aborts=aborts)

    def set_paused(self, is_paused: bool, wall_time_s: float) -> Pause:
        """Supersedes every pause that this router has heard of, and by the time of day, older ones too.

        If the routers and the bootstrap service have all restarted, only a worker may remember the
        last pause. When that worker is heard from again, it must not undo this call.
        """
        serial = max(self._dispatcher.pause.serial + 1, int(1000 * wall_time_s))
        pause = Pause(serial, self._id, is_paused)
        self._dispatcher.take_pause(pause)
        return pause

    def pause_is_done(self, pause: Pause) -> bool:
        all_have_obeyed = all(router.pause >= pause for router in self._routers.values())
        return self.knows_the_routers and all_have_obeyed

    def abort(self, name: str, reason: str) -> GivenAbort:
        """Ends the requests of that name, or all of them.

        The caller clears `is_awaited` when it stops waiting.
        """
        self._num_given += 1
        abort = GivenAbort(self._num_given, name, reason, set(self._last_listed))
        abort.num_aborted[self._id] = self._abort_here(name, reason)
        self._given.append(abort)
        return abort

    def abort_is_done(self, abort: GivenAbort) -> bool:
        if not self.knows_the_routers:
            return False
        was_seen = self._routers[self._id].aborts.num_given >= abort.number
        return was_seen and abort.num_aborted.keys() >= self._routers.keys()

    def on_members(self, members: Members) -> None:
        # A service that has just restarted may not know every router yet.
        if self._id not in members.routers:
            return
        now = self._clock()
        self._routers = members.routers
        for id, listed_at in list(self._last_listed.items()):
            if now - listed_at >= _ABSENCE_S:
                del self._last_listed[id]
        for id, router in members.routers.items():
            self._last_listed[id] = now
            self._obey(id, router.aborts.unfinished)
            self._take_answers(id, router.aborts.num_aborted.get(self._id, {}))
        self._given = [abort for abort in self._given if abort.is_awaited or self._yet_to_obey(abort)]

    def _yet_to_obey(self, abort: GivenAbort) -> set[str]:
        recently_listed = abort.router_ids.intersection(self._last_listed)
        return recently_listed.difference(abort.num_aborted)

    def _take_answers(self, router_id: str, num_aborted: dict[int, int]) -> None:
        for abort in self._given:
            if abort.is_awaited:
                abort.router_ids.add(router_id)
            if abort.number in num_aborted:
                abort.num_aborted.setdefault(router_id, num_aborted[abort.number])

    def _obey(self, giver_id: str, commands: tuple[AbortCommand, ...]) -> None:
        """Obeys each command once, and goes on answering it for as long as it is repeated."""
        before = self._num_aborted.pop(giver_id, {})
        for command in commands:
            if self._id not in command.router_ids:
                continue
            count = before.get(command.number, 0)
            if command.number > self._last_obeyed.get(giver_id, 0):
                self._last_obeyed[giver_id] = command.number
                count = self._abort_here(command.name, command.reason)
            self._num_aborted.setdefault(giver_id, {})[command.number] = count

    def _abort_here(self, name: str, reason: str) -> int:
        sequences = [seq for seq in self._dispatcher.sequences if not name or seq.answers_to(name)]
        self._dispatcher.end_as_aborted(sequences, reason)
        return len(sequences)
