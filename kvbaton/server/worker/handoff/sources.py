"""Decides which other worker a sequence asks for the pages that it lacks. It does no I/O."""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.server.protocol.messages import Holder, Peer, Suspect

# A smaller fetch takes about one round trip on any link, so its time says nothing of the link.
_MIN_TIMED_BYTES = 4 << 20
_NUM_TIMED_FETCHES = 3  # one slow fetch may only have had to connect
_TIMES_LAST_S = 60.0  # after this, one more fetch tries a slow link again
_OLD_STEPS_WEIGHT = 0.9  # in the speed of computing, at each new step


@dataclass
class PageSources:
    """Lists the workers that may supply one sequence's pages. One that fails to is struck off."""

    holders: list[Holder]
    trace_context: str
    # The rest is for a hand-off, so a sequence that came in a grant has none of it.
    prefills: list[Peer] = field(default_factory=list)  # in order of preference
    salt: str = ""
    always_hand_off: bool = False
    suspect: Suspect | None = None

    def holders_for(self, seq: Sequence, num_at_hand: int, avoided_ids: Container[str]) -> list[Holder]:
        """Returns the holders of more tokens than this worker has, with the one that has most first.

        Each has only the tokens that the sequence may take from it.
        """
        holders = [
            holder._replace(num_tokens=_num_usable(seq, holder.num_tokens))
            for holder in self.holders
            if holder.peer.id not in avoided_ids
        ]
        useful = [holder for holder in holders if holder.num_tokens > num_at_hand]
        return sorted(useful, key=lambda holder: holder.num_tokens, reverse=True)

    def strike_holder(self, peer_id: str) -> None:
        self.holders = [holder for holder in self.holders if holder.peer.id != peer_id]

    def strike_prefill(self, peer_id: str) -> None:
        self.prefills = [peer for peer in self.prefills if peer.id != peer_id]


def _num_usable(seq: Sequence, num_held: int) -> int:
    """A holder's last page may be an end, which is of use only as a whole."""
    if seq.keeps_ends and num_held <= seq.num_reusable:
        return num_held
    return min(num_held, seq.num_reusable) // seq.page_size * seq.page_size


@dataclass
class _FetchTimes:
    measured_at: float
    seconds_per_token: deque[float] = field(default_factory=lambda: deque(maxlen=_NUM_TIMED_FETCHES))


class FetchRates:
    """Compares how fast each holder's pages have come with how fast this worker computes.

    A fetch is presumed to be faster, as it is by far on any usual link. Only a holder whose last few
    large fetches were all slower is passed over.
    """

    def __init__(self) -> None:
        self._prefill_seconds = 0.0
        self._prefill_tokens = 0.0
        self._times: dict[str, _FetchTimes] = {}  # by holder

    def on_computed(self, num_tokens: int, seconds: float) -> None:
        self._prefill_seconds = _OLD_STEPS_WEIGHT * self._prefill_seconds + seconds
        self._prefill_tokens = _OLD_STEPS_WEIGHT * self._prefill_tokens + num_tokens

    def on_fetched(self, peer_id: str, num_tokens: int, num_bytes: int, began: float, now: float) -> None:
        if num_bytes >= _MIN_TIMED_BYTES:
            times = self._times.setdefault(peer_id, _FetchTimes(now))
            times.measured_at = now
            times.seconds_per_token.append((now - began) / num_tokens)

    def computing_is_faster(self, peer_id: str) -> bool:
        times = self._times.get(peer_id)
        if times is None or len(times.seconds_per_token) < _NUM_TIMED_FETCHES:
            return False
        return min(times.seconds_per_token) * self._prefill_tokens > self._prefill_seconds

    def tick(self, now: float) -> None:
        """Forgets a holder's oldest time once none has been measured for long, and in the end all."""
        for peer_id, times in list(self._times.items()):
            if now - times.measured_at > _TIMES_LAST_S:
                times.measured_at = now
                times.seconds_per_token.popleft()
                if not times.seconds_per_token:
                    del self._times[peer_id]
