"""Hosts for tests: network namespaces on one cable, with nothing else in reach."""

import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.deploy import need
from tests.support.forks import KVBATON, ForkedCommand, enter_network, is_kvbaton


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Host:
    def __init__(self, address, folder, stack):
        self.name, self.address, self.folder, self.stack = f"kvbaton-{uuid.uuid4().hex[:8]}", address, folder, stack
        self.network = f"/run/netns/{self.name}"
        ip("netns", "add", self.name)
        stack.callback(ip, "netns", "delete", self.name)
        ip("-n", self.name, "link", "set", "lo", "up")

    def run(self, command, **env):
        """Starts a command on this host. A kvbaton command is forked, which is quicker."""
        path = self.folder / f"{self.name}-{uuid.uuid4().hex[:8]}.log"
        env = os.environ | env
        with path.open("w") as log:
            if is_kvbaton(command):
                process = ForkedCommand(command[len(KVBATON) :], path, env, network=self.network)
            else:
                process = subprocess.Popen(
                    ["ip", "netns", "exec", self.name, *command], env=env, stdout=log, stderr=log
                )
        self.stack.callback(lambda: (process.kill(), process.wait(), print(path.read_text()[-2000:])))
        return process

    def unplug(self, unplugged):
        """For the near host, which has the switch. Packets vanish, as when that fails."""
        ip("-n", self.name, "link", "set", "port", *(["nomaster"] if unplugged else ["master", "switch"]))

    @contextmanager
    def inside(self):
        """This thread, and those that it starts, open their sockets on this host."""
        with open("/proc/thread-self/ns/net") as home:
            enter_network(self.network)
            try:
                yield
            finally:
                enter_network(f"/proc/self/fd/{home.fileno()}")


@contextmanager
def two_hosts(folder):
    need("ip")
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    with ExitStack() as stack:
        near, far = Host("192.0.2.1", folder, stack), Host("192.0.2.2", folder, stack)
        ip("-n", near.name, "link", "add", "switch", "type", "bridge")
        for host, port in ((near, "own"), (far, "port")):
            ip("-n", near.name, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", host.name)
            ip("-n", near.name, "link", "set", port, "master", "switch", "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            ip("-n", host.name, "link", "set", "eth0", "up")
        ip("-n", near.name, "link", "set", "switch", "up")
        yield near, far
