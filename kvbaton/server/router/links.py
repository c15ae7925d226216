"""Works out the state of each link from a prefill to a decode worker, from the reports of both."""

from collections.abc import Collection
from itertools import product
from typing import Literal, NamedTuple

from kvbaton.server.router.placement import RemoteWorker


class Link(NamedTuple):
    prefill: str
    decode: str
    state: Literal["ok", "dead"]
    transport: str | None
    bytes_per_second: float | None
    error: str | None


def _why_dead(prefill: RemoteWorker, decode: RemoteWorker) -> str | None:
    for worker in (prefill, decode):
        if worker.state == "lost":
            return f"the router gets no answer from {worker.info.id} at {worker.info.address}"
    outbound = prefill.report.outbound_links.get(decode.info.id)
    if outbound and outbound.error:
        return f"a write failed ({outbound.error})"
    if prefill.info.id in decode.report.dead_links:
        return f"{decode.info.id} got no answer, or no sound pages, from {prefill.info.address}"
    return None


def known_links(workers: Collection[RemoteWorker]) -> list[Link]:
    """Lists the links that have carried pages, and those that are dead.

    A link that is still untried is left out.
    """
    prefills = [worker for worker in workers if worker.info.role == "prefill"]
    decodes = [worker for worker in workers if worker.info.role == "decode"]
    links = []
    for prefill, decode in product(prefills, decodes):
        outbound = prefill.report.outbound_links.get(decode.info.id)
        error = _why_dead(prefill, decode)
        if outbound or error:
            link = Link(
                prefill=prefill.info.id,
                decode=decode.info.id,
                state="dead" if error else "ok",
                transport=outbound.transport if outbound else None,
                bytes_per_second=outbound.bytes_per_second if outbound and not error else None,
                error=error,
            )
            links.append(link)
    return links
