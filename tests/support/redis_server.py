"""A real Valkey or Redis server on loopback."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import redis

from tests.support.deploy import flags, free_port, need, until


@contextmanager
def redis_server(folder, **options):
    """Yields its process, with the server's `port` and `url`, and a `client`."""
    port, program = free_port(), shutil.which("valkey-server") or need("redis-server")
    folder.mkdir(exist_ok=True)
    settings = flags({"port": port, "bind": "127.0.0.1", "save": "", "dir": folder} | options)
    arguments = [word for setting in settings for word in setting.split("=", 1)]
    with subprocess.Popen([program, *arguments], stdout=subprocess.DEVNULL) as process:
        process.port, process.url = port, f"redis://127.0.0.1:{port}"
        process.client = redis.Redis.from_url(process.url)

        def up():
            with suppress(redis.ConnectionError):
                return process.client.ping()

        try:
            until(up)
            yield process
        finally:
            process.kill()
