"""What one router carries, with 64 simulated workers and 1,000 streams; and what each rank of a worker weighs."""

import asyncio
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.servers import KVBATON, cpu_seconds, serve, show, show_machine
from benchmarks.slice_model import SLICE
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.server.bootstrap.client import BootstrapClient
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.addresses import listen
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S
from kvbaton.tools.clients.client import Client

WORKERS, STREAMS, SECONDS = 64, 1000, 8
WEIGHTS = WeightGeneration(fingerprint={"weights": "simulated"})


def description() -> messages.Description:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return messages.Description("simulated", "deepseek_v32", 256, (), {"tokenizer.json": tokenizer.to_str().encode()})


class SimulatedWorker:
    """Speaks the real protocol over real sockets, and computes nothing."""

    def __init__(self, role: messages.Role, bootstrap: str) -> None:
        self.channel, self.streams = Channel(role, None, self.receive), dict[str, tuple[messages.Peer, int]]()
        address = f"127.0.0.1:{self.channel.listen('127.0.0.1', 0)}"
        self.info = messages.WorkerInfo(self.channel.id, role, address, 0, WEIGHTS, 10**6, 10**6, 64, "")
        self.bootstrap = BootstrapClient(self.channel, bootstrap)

    def receive(self, sender: str, message: messages.Message) -> None:
        match message:
            case messages.Members():
                self.bootstrap.on_answer()
            case messages.Describe():
                self.channel.send(messages.Peer(sender), description())
            case messages.Poll():
                self.channel.send(messages.Peer(sender), messages.Report(False, [], {}, root_keys=[WEIGHTS.root_key]))
            case messages.Submit():
                self.streams[message.id] = messages.Peer(sender), 0

    def step(self) -> None:
        for id, (router, serial) in self.streams.items():
            self.channel.send(router, messages.Output(id, serial, [65]))
            self.streams[id] = router, serial + 1


class Reader(asyncio.Protocol):
    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.tail = tokens, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        body = json.dumps({"prompt": list(range(200)), "max_tokens": 10**5, "stream": True}).encode()
        assert isinstance(transport, asyncio.Transport)
        transport.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def data_received(self, data: bytes) -> None:
        self.tokens[0] += (self.tail + data).count(b"data: ")
        self.tail = data[-5:]


async def carry(port: int, bootstrap: str, processes: dict[str, psutil.Process]) -> None:
    workers = [SimulatedWorker("decode" if n % 2 else "prefill", bootstrap) for n in range(WORKERS)]
    client, received, loop = Client(f"127.0.0.1:{port}"), [0], asyncio.get_running_loop()

    async def beat() -> None:
        while True:
            for worker in workers:
                worker.bootstrap.heartbeat(None, worker.info)
            await asyncio.sleep(POLL_INTERVAL_S)

    async def shares(rate: int | None) -> str:
        """Offer each stream `rate` tokens a second, or as many as the router takes, for a while."""
        before, first, sent = {name: cpu_seconds([p]) for name, p in processes.items()}, received[0], 0
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < SECONDS:
            if sent - (received[0] - first) < 4 * STREAMS if rate is None else sent < elapsed * rate * STREAMS:
                sent += STREAMS
                for worker in workers:
                    worker.step()
                    await asyncio.sleep(0)
            await asyncio.sleep(0.002)
        used = ", ".join(f"{name} {(cpu_seconds([p]) - before[name]) / elapsed:.0%}" for name, p in processes.items())
        return f"{(received[0] - first) / elapsed:,.0f} tokens/s; of a core: {used}"

    beating = asyncio.create_task(beat())
    for _ in range(120):
        try:
            await asyncio.to_thread(client.call, "/health")
            break
        except OSError:
            await asyncio.sleep(0.5)
    show(f"Router, {WORKERS} workers, idle", await shares(0))
    for _ in range(STREAMS):
        await loop.create_connection(lambda: Reader(received), "127.0.0.1", port)
    async with asyncio.timeout(60):
        while sum(len(worker.streams) for worker in workers) < STREAMS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    show(f"Router, {STREAMS} streams at 2 tokens/s", await shares(2))
    show(f"Router, {STREAMS} streams, saturated", await shares(None))
    show("Streams moved, as if a worker had been lost", str(sum(len(worker.streams) for worker in workers) - STREAMS))
    beating.cancel()


def router() -> None:
    with listen("127.0.0.1", 0) as one, listen("127.0.0.1", 0) as other:
        port, inner = one.getsockname()[1], other.getsockname()[1]
    commands = {
        "bootstrap": [f"--port={inner}"],
        "router": [f"--port={port}", f"--bootstrap=127.0.0.1:{inner}", f"--min-workers={WORKERS}"],
    }
    processes = {
        name: psutil.Popen([*KVBATON, name, *flags], stderr=subprocess.DEVNULL) for name, flags in commands.items()
    }
    try:
        asyncio.run(carry(port, f"127.0.0.1:{inner}", processes))
    finally:
        for process in processes.values():
            process.kill()


def resident(model: Path, degree: int) -> float:
    """Anonymous memory of a worker's heaviest rank."""
    flags = ("--load-format=dummy", "--prefill-workers=0", "--max-total-tokens=64", "--threads=1")
    with serve(f"--model-path={model}", f"--tp-size={degree}", *flags) as server:
        memory = [process.memory_info() for process in server.processes if "worker" in process.cmdline()]
        return float(max(info.rss - info.shared for info in memory))


def ranks() -> None:
    config = json.loads((SLICE / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:  # the same code, with next to no weights
        small = {"hidden_size": 16, "vocab_size": 64, "q_lora_rank": 16, "kv_lora_rank": 16}
        Path(folder, "config.json").write_text(json.dumps(config | small))
        base = resident(Path(folder), 2)
    for degree in (1, 2, 4):
        expected = EngineConfig(EngineOptions(str(SLICE), load_format="dummy", tp_size=degree)).weight_bytes
        measured = resident(SLICE, degree) - base
        show(
            f"Weights on a rank at --tp-size {degree}",
            f"{measured / 1e6:.0f} MB resident, {expected / 1e6:.0f} MB by count",
        )


if __name__ == "__main__":
    show_machine()
    router()
    ranks()
