"""Workers that speak a router's protocol over real sockets, and compute nothing."""

from typing import Any

import zmq
from msgspec import msgpack
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.server.protocol import messages
from kvbaton.server.protocol.channel import BOOTSTRAP_ID
from kvbaton.server.protocol.generations import WeightGeneration

_WEIGHTS = WeightGeneration(fingerprint={"weights": "simulated"})
_TOKENS = [65]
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
                case {"type": "Poll"}:
                    self._send(messages.Report(False, [], {}, weights_ids=[_WEIGHTS.weights_id], role=self._role))
                case {"type": "Submit", "choices": choices}:
                    self.next_serials |= {choice["id"]: 0 for choice in choices}

    def step(self) -> None:
        for message in self._outputs() if self.next_serials else []:
            self._send(message)
        self.next_serials = {id: serial + 1 for id, serial in self.next_serials.items()}

    def close(self) -> None:
        self._listener.close(linger=0)
        self._bootstrap.close(linger=0)

    def _send(self, message: Any) -> None:
        self._listener.send_multipart([self._router, msgpack.encode(message)])

    def _info(self) -> Any:
        return messages.WorkerInfo(self._id, self._role, self._address, 0, _WEIGHTS, _ROOM, _ROOM, _MAX_RUNNING, "")

    def _outputs(self) -> list[Any]:
        return [messages.Outputs([messages.Output(id, serial, _TOKENS) for id, serial in self.next_serials.items()])]
