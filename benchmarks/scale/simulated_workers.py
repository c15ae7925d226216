"""Workers that speak a router's protocol over real sockets, and compute nothing."""

from typing import Any

import zmq
from msgspec import msgpack
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.server.protocol import messages
from kvbaton.server.protocol.channel import BOOTSTRAP_ID
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.router.metrics import WORKER_COUNTERS, WORKER_GAUGES

WEIGHTS = WeightGeneration(fingerprint={"weights": "simulated"})
TOKENS = [65]
TOKEN_EVENT = b'"text":"b"'  # how that token looks in a stream
PAGE_SIZE = 16
METRICS = dict.fromkeys([*WORKER_GAUGES, *WORKER_COUNTERS], 1000.0)
_ROOM, _MAX_RUNNING = 10**6, 64


def _description() -> messages.Description:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return messages.Description("simulated", "deepseek_v32", 256, (), {"tokenizer.json": tokenizer.to_str().encode()})


class SimulatedWorker:
    """It gives each of its streams one token at every step."""

    def __init__(self, id: str, role: messages.Role, bootstrap: str) -> None:
        context = zmq.Context.instance()
        self._id, self._role = id, role
        self._listener = context.socket(zmq.ROUTER)
        self._address = f"127.0.0.1:{self._listener.bind_to_random_port('tcp://127.0.0.1')}"
        self._bootstrap = context.socket(zmq.DEALER)
        self._bootstrap.routing_id = f"{id} {BOOTSTRAP_ID}".encode()
        self._bootstrap.connect(f"tcp://{bootstrap}")
        self._router = b""
        self.next_serials: dict[str, int] = {}  # of each stream

    def heartbeat(self) -> None:
        while self._bootstrap.poll(0):
            self._bootstrap.recv()
        self._bootstrap.send(msgpack.encode({"type": "Heartbeat", "member": self._info(), "joined": True}))

    def answer(self) -> None:
        while self._listener.poll(0):
            self._router, payload = self._listener.recv_multipart()
            match msgpack.decode(payload):
                case {"type": "Describe"}:
                    self._send(_description())
                case {"type": "Poll"} as fields:
                    self._on_poll(fields)
                case {"type": "Submit"} as fields:
                    self._on_submit(fields)

    def step(self) -> int:
        """Returns the number of tokens that it has sent."""
        outputs = [messages.Output(id, serial, TOKENS) for id, serial in self.next_serials.items()]
        if outputs:
            self._send(messages.Outputs(outputs))
        self.next_serials = {id: serial + 1 for id, serial in self.next_serials.items()}
        return len(outputs)

    def send_metrics(self) -> None:
        self._send(messages.MetricsReport(METRICS, num_switches=0))

    def close(self) -> None:
        self._listener.close(linger=0)
        self._bootstrap.close(linger=0)

    def _on_poll(self, fields: dict[str, Any]) -> None:
        self._send(self._new_report())

    def _on_submit(self, fields: dict[str, Any]) -> None:
        self.next_serials |= {choice["id"]: 0 for choice in fields["choices"]}

    def _new_report(self) -> messages.Report:
        return messages.Report(False, [], METRICS, weights_ids=[WEIGHTS.weights_id], role=self._role)

    def _send(self, message: Any) -> None:
        self._listener.send_multipart([self._router, msgpack.encode(message)])

    def _info(self) -> messages.WorkerInfo:
        info = messages.WorkerInfo(self._id, self._role, self._address, 0, WEIGHTS, _ROOM, _ROOM, _MAX_RUNNING, "")
        return replace(info, page_size=PAGE_SIZE)
