"""Chooses how pages travel between the workers of `kvbaton serve`, which share a host."""

import ctypes
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

from kvbaton.server.options import ServerOptions

log = logging.getLogger(__name__)

_YAMA_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_MAX_YAMA_SCOPE = 1  # up to which a process can let others copy into it, as UCX does


def _cma_is_allowed() -> bool:
    """Cross-memory attach copies straight into another process. Yama or a seccomp profile can forbid it."""
    if sys.platform != "linux" or (_YAMA_SCOPE.exists() and int(_YAMA_SCOPE.read_text()) > _MAX_YAMA_SCOPE):
        return False
    zero = ctypes.c_ulong(0)  # the call copies nothing
    return bool(ctypes.CDLL(None).process_vm_writev(os.getpid(), None, zero, None, zero, zero) == 0)


def with_one_host_transport(options: ServerOptions) -> ServerOptions:
    """Replaces UCX with the `tcp` backend, whose port asks for a token, where UCX has no safe way to a CPU's pool.

    Without cma, UCX has two ways. Its TCP port takes writes from any local user. Its queue in shared memory is blocked
    for good if a prefill worker dies in the middle of a copy.
    """
    is_ours_to_choose = options.disaggregation_transfer_backend == "ucx" and "UCX_TLS" not in os.environ
    if not is_ours_to_choose or options.device != "cpu" or _cma_is_allowed():
        return options
    log.warning("this host lets no process copy into another (cma), so pages travel by the slower tcp backend")
    return replace(options, disaggregation_transfer_backend="tcp")
