"""Hands a prompt's pages to another process over UCX, from GPU memory to GPU memory. Run alone, it is that process."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

from benchmarks.gpu.timing import DEVICE, Figures, python_module
from gpu_checks.engines import Steps
from kvbaton.engine.offline import Engine
from kvbaton.server.protocol.timeouts import TRANSPORT_TIMEOUT_S
from kvbaton.transport.base import Range
from kvbaton.transport.ucx import UcxTransport

_MARK = "ucx check: "  # libraries print too


def _send(pipe: IO[str], message: Any) -> None:
    print(_MARK + json.dumps(message), file=pipe, flush=True)


def _receive(pipe: IO[str]) -> Any:
    for line in pipe:
        if line.startswith(_MARK):
            return json.loads(line.removeprefix(_MARK))
    raise AssertionError("the other process has ended")


def _open_transport(engine: Engine) -> UcxTransport:
    engine.runner.reset()  # waits for the pool to be filled, since UCX writes outside any stream
    return UcxTransport(engine.runner.pool.memory, loopback=True, timeout_s=TRANSPORT_TIMEOUT_S)


def _outcome(steps: Steps, engine: Engine, pages: list[int]) -> list[Any]:
    """Returns the pages' checksums, and what a step makes of those pages."""
    checksums = engine.runner.pool.memory.checksums(pages)
    result = steps.decode(engine, pages, steps.depth, steps.params)
    return [checksums, result.drafts, result.tokens, [entry.value for entry in result.logprobs]]


def hand_off(steps: Steps) -> Figures:
    command = [*python_module(__spec__.name), str(Path(steps.path) / "peer")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdin and peer.stdout
        try:
            _send(peer.stdin, [steps.raw_config, steps.cache_dtype, steps.tokens])
            engine = steps.engine()
            transport = _open_transport(engine)
            steps.prefill(engine)
            descriptor = bytes.fromhex(_receive(peer.stdout))
            targets = [1 + page for page in reversed(steps.pages)]
            size = engine.runner.pool.data.shape[1]
            ranges = [
                Range(page * size, target * size, size) for page, target in zip(steps.pages, targets, strict=True)
            ]
            transport.write(descriptor, ranges).result()  # the first write also connects
            began = time.perf_counter()
            transport.write(descriptor, ranges).result()
            seconds = time.perf_counter() - began
            _send(peer.stdin, targets)
            assert _receive(peer.stdout) == _outcome(steps, engine, steps.pages)
        finally:
            peer.kill()
    return {"GB/s": len(ranges) * size / seconds / 1e9, "route": transport.route_to(descriptor)}


def _take_hand_off(folder: Path) -> None:
    config, cache_dtype, tokens = _receive(sys.stdin)
    steps = Steps(config, folder, DEVICE, cache_dtype)
    steps.tokens = tokens
    engine = steps.engine()
    transport = _open_transport(engine)
    transport.expect_writes(True)
    _send(sys.stdout, transport.descriptor.hex())
    outcome = _outcome(steps, engine, pages=_receive(sys.stdin))
    transport.close()
    _send(sys.stdout, outcome)


if __name__ == "__main__":
    _take_hand_off(Path(sys.argv[1]))
