"""Describes pauses and aborts, which an administrator gives to one router and all must obey.

Routers cannot call each other. Each router puts its status in its heartbeats, and the bootstrap
service shows that status to the other routers. A status is repeated for as long as it is true, so
any one heartbeat may be lost.
"""

from typing import NamedTuple

from msgspec import Struct


class Pause(NamedTuple):
    """Says whether the deployment is paused.

    Every process keeps the greatest `Pause` that it has heard of, and passes that on.
    """

    serial: int = 0  # rises with each pause and resumption, and is at least their time of day in ms
    router_id: str = ""  # settles a tie between two routers
    is_paused: bool = False


class AbortCommand(Struct, frozen=True):
    number: int  # rises with each abort that a router gives
    name: str  # of the requests to end; empty for all
    reason: str
    router_ids: tuple[str, ...]  # the routers that have yet to obey this abort


class AbortStatus(Struct, frozen=True):
    """Lists a router's own aborts, and what the router has done about the others' aborts."""

    num_given: int = 0
    unfinished: tuple[AbortCommand, ...] = ()
    # This counts the sequences ended, by the router that gave the abort and the abort's number.
    num_aborted: dict[str, dict[int, int]] = {}


class RouterStatus(NamedTuple):
    pause: Pause
    aborts: AbortStatus
