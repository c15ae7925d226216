"""NIXL's transport between real processes. UCX reads its settings once, so each end has a process of its own."""

from contextlib import ExitStack

import psutil
import pytest

from kvbaton.transport.ucx import ONE_HOST_ENVIRONMENT
from tests.support.deploy import FORKS, until
from tests.support.transport_end import SIZE, serve_end

TCP, SHARED_MEMORY = {"UCX_TLS": "tcp,cuda_copy"}, {"UCX_TLS": "posix,self,cuda_copy"}


class RemoteEnd:
    """It has the methods of an `End`, which run in another process."""

    def __init__(self, value, environment, log):
        self.pipe, theirs = FORKS.Pipe()
        self.log = log
        self.process = FORKS.Process(target=serve_end, args=(theirs, value, environment, log))
        self.process.start()
        theirs.close()

    def __getattr__(self, name):
        def call(*arguments):
            self.pipe.send((name, arguments))
            return self.pipe.recv()

        return call

    def freeze(self):
        process = psutil.Process(self.process.pid)
        process.suspend()
        until(lambda: all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in process.threads()))

    def thaw(self):
        psutil.Process(self.process.pid).resume()

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(value, environment):
            end = RemoteEnd(value, environment, tmp_path / f"{value}.log")
            stack.callback(end.kill)
            return end

        yield start


def test_a_peer_with_a_write_in_flight_is_not_forgotten(start):
    writer, frozen, newcomer = (start(value, TCP) for value in (1, 2, 3))
    peer = frozen.descriptor()
    assert writer.write(peer) is None
    frozen.freeze()
    writer.begin_write(peer, SIZE // 2)
    assert writer.write(newcomer.descriptor()) is None
    assert writer.is_writing()
    frozen.thaw()
    assert writer.wait() is None
    assert frozen.values() == {1}


def test_each_peer_has_its_own_route(start):
    writer = start(1, {"UCX_TLS": "posix,self,tcp,cuda_copy"})
    near, also_near, far = start(2, SHARED_MEMORY), start(3, SHARED_MEMORY), start(4, TCP)
    for end, route in ((near, "ucx posix/memory"), (also_near, "ucx posix/memory"), (far, "ucx tcp/lo")):
        assert writer.write(end.descriptor()) is None
        assert writer.route_to(end.descriptor()) == route


def test_in_shared_memory_a_write_ends_when_its_peer_dies(start):
    writer, target = (start(value, ONE_HOST_ENVIRONMENT | SHARED_MEMORY) for value in (1, 2))
    peer = target.descriptor()
    assert writer.write(peer) is None
    target.freeze()
    writer.begin_write(peer)
    assert writer.write(start(3, SHARED_MEMORY).descriptor()) is None
    assert writer.is_writing()  # a write is not done while its bytes wait in the peer's queue
    target.kill()
    writer.wait()  # UCX may call it done or failed. Either way its source pages are free again
    assert isinstance(writer.write(peer), ConnectionError)


def test_an_acknowledged_write_is_done_only_on_the_peers_word(start):
    """With cma, UCX itself calls a write to a frozen peer done, as libfabric does."""
    writer, target = start(1, ONE_HOST_ENVIRONMENT), start(2, ONE_HOST_ENVIRONMENT)
    for end in (writer, target):
        end.use_acknowledgements(2)
    peer = target.descriptor()
    assert writer.write(peer) is None
    assert target.values() == {1, 2}
    target.freeze()
    assert "did not acknowledge" in str(writer.write(peer))
    target.thaw()
    writer.begin_write(peer, SIZE // 2)
    assert writer.wait() is None
    assert target.values() == {1}


def test_nixls_own_warnings_reach_the_log(start):
    """NIXL says at this level that it has found EFA devices, which UCX would not use well."""
    writer, target = start(1, TCP), start(2, SHARED_MEMORY)
    assert isinstance(writer.write(target.descriptor()), ConnectionError)
    warnings = [line for line in writer.log.read_text().splitlines() if line.startswith("W")]
    assert any("unreachable" in line for line in warnings)


def test_a_backend_whose_plugin_does_not_load_is_refused_by_name(start):
    """The wheel leaves out the libraries that this plugin needs: libfabric, hwloc and the CUDA driver."""
    refusal = start(1, TCP).open_libfabric()
    assert "cannot start its LIBFABRIC backend" in refusal
    assert "install libfabric" in refusal
