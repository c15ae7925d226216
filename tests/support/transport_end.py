"""One end of a UCX link, which a test runs in a process of its own and steers through a pipe."""

import os

import numpy as np
import pytest

from kvbaton.transport import nixl
from kvbaton.transport.acknowledged import AcknowledgedTransport
from kvbaton.transport.base import Range
from kvbaton.transport.ucx import UcxTransport

SIZE = 1 << 16


class End:
    """A pool that is full of one value, and a transport that forgets an unused peer at once."""

    def __init__(self, value):
        nixl._FORGET_PEER_AFTER_S = 0.0
        self.pool, self.writes = np.full(SIZE, value, np.uint8), []
        self.transport = UcxTransport(self.pool, loopback=True, timeout_s=60)
        self.transport.expect_writes(True)

    def descriptor(self):
        return self.transport.descriptor

    def begin_write(self, peer, offset=0):
        self.writes.append(self.transport.write(peer, [Range(offset, offset, SIZE // 2)]))

    def wait(self):
        """Returns the error of the latest write that it has not waited for, or None."""
        return self.writes.pop().exception(15)

    def write(self, peer):
        self.begin_write(peer)
        return self.wait()

    def is_writing(self):
        return not self.writes[-1].done()

    def values(self):
        return set(self.pool.tolist())

    def route_to(self, peer):
        return self.transport.route_to(peer)

    def open_libfabric(self):
        with pytest.raises(ValueError) as refusal:
            AcknowledgedTransport(self.pool, "LIBFABRIC", timeout_s=1)
        return str(refusal.value)

    def use_acknowledgements(self, timeout_s):
        """They run over UCX here, since libfabric is not installed."""
        self.transport = AcknowledgedTransport(self.pool, "UCX", timeout_s)
        self.transport.expect_writes(True)


def serve_end(pipe, value, environment, log):
    os.environ |= environment
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    end = End(value)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(end, name)(*arguments))
