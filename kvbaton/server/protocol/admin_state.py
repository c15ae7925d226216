"""What an administrator tells one router, and every router must obey: pauses and aborts.

Routers cannot call each other. Each states its orders in its heartbeats, and the bootstrap service shows every
router's statement to the others. A statement is repeated for as long as it holds, so any of them may be lost.
"""

from typing import NamedTuple

from msgspec import Struct


class Pause(NamedTuple):
    """Whether the deployment is paused. Every process keeps the greatest that it has heard of, and passes it on."""

    serial: int = 0  # rises with each pause and each resumption
    router_id: str = ""  # which settles a tie between two routers
    is_paused: bool = False


class AbortCommand(Struct, frozen=True):
    number: int  # rises with each order that a router gives
    name: str  # of the requests to end; empty for all
    reason: str
    router_ids: tuple[str, ...]  # those that have yet to obey it


class AbortStatus(Struct, frozen=True):
    """A router's own aborts, and what it has done about the others'."""

    num_given: int = 0
    unfinished: tuple[AbortCommand, ...] = ()
    num_aborted: dict[str, dict[int, int]] = {}  # sequences, by the router that gave the order and its number


class RouterStatus(NamedTuple):
    pause: Pause
    aborts: AbortStatus
