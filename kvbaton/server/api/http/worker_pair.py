"""Reads the header in which a request names its two workers. `kvbaton verify` sends that header."""

from collections.abc import Mapping

from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.router.dispatcher import Dispatcher

_HEADER = "x-kvbaton-workers"


def requested_pair(headers: Mapping[str, str], dispatcher: Dispatcher) -> tuple[str, ...]:
    """Returns the ids of the two workers, or no ids if the request leaves the choice to the router."""
    if _HEADER not in headers:
        return ()
    ids = tuple(id.strip() for id in headers[_HEADER].split(","))
    roles = {worker.info.id: worker.info.role for worker in dispatcher.ready_workers()}
    if [roles.get(id) for id in ids] != ["prefill", "decode"]:
        message = "must be PREFILL_ID,DECODE_ID, of two workers that /workers shows as ready"
        raise ApiError(400, message, _HEADER)
    return ids
