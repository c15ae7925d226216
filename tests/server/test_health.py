"""The probes' port."""

import asyncio
import socket

from kvbaton.server import health


def test_silent_callers_give_way_to_a_probe(monkeypatch):
    async def probe_after_silent_callers(listener):
        await health.serve_health(listener, lambda: True)
        connections = [await asyncio.open_connection(*listener.getsockname()) for _ in range(100)]
        (oldest, _), (reader, writer) = connections[0], connections[-1]
        writer.write(b"GET /health HTTP/1.1\r\n\r\n")
        answers = await asyncio.wait_for(asyncio.gather(oldest.read(), reader.readline()), 30)
        for _, writer in connections:
            writer.close()
        return answers

    monkeypatch.setattr(health, "_READ_TIMEOUT_S", 600)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(probe_after_silent_callers(listener)) == [b"", b"HTTP/1.1 200 OK\r\n"]
