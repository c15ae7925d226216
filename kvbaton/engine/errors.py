"""Describes why one sequence failed, in a form that travels from the step to the client."""

from enum import Enum
from typing import NamedTuple


class ErrorKind(Enum):
    """Code decides by the kind, as when the API chooses an HTTP status. Only people read the message."""

    GRAMMAR = "grammar"  # the request's grammar allows no next token
    NAN_LOGITS = "nan_logits"
    WORKER_DEATHS = "worker_deaths"  # the sequence seems to crash the workers that run it
    NO_WORKER = "no_worker"  # no worker with room for the sequence came in time


class SequenceError(NamedTuple):
    kind: ErrorKind
    message: str
