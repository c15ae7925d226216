"""What the tests' fork server imports once, so that no process has to. Nothing here starts a thread or an agent."""

import gc

import numba.parfors.parfor  # noqa: F401
import pytest  # noqa: F401
from numba.core.registry import cpu_target

import kvbaton.kernels.cpu.backend
import kvbaton.server.api.app  # noqa: F401
from tests.support import faults, forks  # noqa: F401

cpu_target.target_context.refresh()
# Every worker collects garbage once it has loaded. Walking these modules would take a quarter of its
# start, and make it copy the memory that they lie in.
gc.collect()
gc.freeze()
