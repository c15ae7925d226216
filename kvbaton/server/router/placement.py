"""The router's picture of each worker, and its choice among them."""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvbaton.server.protocol.messages import Member

_BLOCK = 16  # tokens per remembered piece of a prefix
_TOKENS_PER_REQUEST = 256  # a worker is worth one more running request if it has this much more of the prompt


def prefix_blocks(tokens: list[int], salt: str) -> list[int]:
    blocks, chained = [], hash(salt)
    for start in range(0, len(tokens) - _BLOCK, _BLOCK):
        chained = hash((chained, *tokens[start : start + _BLOCK]))
        blocks.append(chained)
    return blocks


@dataclass(eq=False)
class Remote:
    member: Member
    heard: float
    reported: float = 0.0
    state: str = "starting"  # then ready, draining or lost
    listed: bool = True  # by the bootstrap service, when it was last asked
    metrics: dict[str, float] = field(default_factory=dict)
    jobs: dict[str, int] = field(default_factory=dict)  # and the load of each, in tokens
    chosen: int = 0  # when it last was
    _blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # a guess at its cache: what it was sent

    def uncached(self, blocks: list[int]) -> int:
        known = next((index for index, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        return (len(blocks) - known) * _BLOCK

    def remember(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self.member.pool_tokens // _BLOCK:
            self._blocks.popitem(last=False)

    def take(self, job: str, blocks: list[int], turn: int) -> None:
        self.jobs[job] = _BLOCK + self.uncached(blocks) if self.member.role == "prefill" else _TOKENS_PER_REQUEST
        self.chosen = turn
        self.remember(blocks)


def rank(workers: list[Remote], blocks: list[int]) -> list[Remote]:
    """Least work first: what it has already, and what it lacks of this prompt. Equals take turns."""

    def cost(worker: Remote) -> tuple[bool, int, int]:
        full = len(worker.jobs) >= worker.member.max_running
        return full, sum(worker.jobs.values()) + worker.uncached(blocks), worker.chosen

    return sorted(workers, key=cost)
