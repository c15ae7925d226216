"""What a running stream pays when another request's page of 200 MB is moved, copied or cleared.

The model has all the recurrent state of GLM-5.3-Flash, 34 layers of 64 heads, and next to no weights. So a step does
little but read and write that state, and no real model's step is as short beside its page.
"""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.neighbours import Pause, longest_pause, token_request
from benchmarks.servers import Peers, in_turn, serve, show
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.tools.clients.client import Client, Json

_MODEL = Path(__file__).parent / "thin-hybrid"
_PAGE_SIZE = 384  # the state is as large in a page of any size, and a whole page of these is soon computed
_FLAGS = (
    f"--model-path={_MODEL}",
    "--load-format=dummy",
    "--speculative-algorithm=none",
    "--threads=1",
    f"--page-size={_PAGE_SIZE}",
    f"--max-total-tokens={8 * _PAGE_SIZE}",
)
_ROUNDS = 5
_NO_PAGE = "joins, and moves no page"

Case = Callable[[], Callable[[], None]]  # prepares a request, and returns a function that sends it


class _Cases:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._seeds = itertools.count(1)

    def new_prompt(self, length: int, **least: int) -> Callable[[], None]:
        return partial(self.send, token_request(length, next(self._seeds)), **least)

    def next_turn(self, num_new: int, **least: int) -> Callable[[], None]:
        """The first turn leaves an end of 19 tokens."""
        first = token_request(1, next(self._seeds), max_tokens=19) | {"return_token_ids": True}
        (choice,) = self._client.call("/v1/completions", first)["choices"]
        prompt = first["prompt"] + choice["token_ids"] + [0] * num_new
        return partial(self.send, first | {"prompt": prompt, "max_tokens": 1}, **least)

    def answer(self) -> Callable[[], None]:
        return partial(self.send, token_request(1, next(self._seeds), max_tokens=19))

    def send(self, body: Json, **least: int) -> None:
        """Checks that the page took the way that is being measured."""
        reply = self._client.call("/v1/completions", body)
        counts = reply["stats"] | reply["usage"]["prompt_tokens_details"]
        for name, count in least.items():
            if counts[f"{name}_tokens"] < count:
                raise SystemExit(f"{name}_tokens is {counts[f'{name}_tokens']}, and not {count}")


def _measure(client: Client, deployment: str, cases: dict[str, Case]) -> None:
    """Shows each case's pause, and what it adds to that of a request which only joins the batch."""

    def pause(case: Case) -> Pause:
        return longest_pause(client, case(), max_tokens=4 * _PAGE_SIZE)

    all_rounds = in_turn(pause, dict[str, Case | None](cases), 1 + _ROUNDS)
    pauses = {name: rounds[1:] for name, rounds in all_rounds.items()}  # the first records the passes
    steps = {name: [each.longest_s / each.usual_step_s for each in rounds] for name, rounds in pauses.items()}
    show(f"{deployment}: a usual step", f"{1000 * median(each.usual_step_s for each in pauses[_NO_PAGE]):.0f} ms")
    for name, own in steps.items():
        added = median(own) - median(steps[_NO_PAGE])
        figures = f"{median(own):.1f} steps ({min(own):.1f} to {max(own):.1f}), which adds {added:.1f}"
        show(f"{deployment}: pause while a request {name}", figures)


def recurrent_pages(peers: Peers) -> None:
    config = EngineConfig(EngineOptions(str(_MODEL), load_format="dummy", page_size=_PAGE_SIZE))
    show("A page", f"{config.layout.page_bytes / 1e6:.0f} MB")
    with serve(*_FLAGS) as server:
        cases = _Cases(server.client)
        disaggregated: dict[str, Case] = {
            _NO_PAGE: partial(cases.new_prompt, 1),
            "is handed off": partial(cases.new_prompt, 20, transferred=19),
            "leaves an answer's end": cases.answer,
            "goes on in a copy of an end": partial(cases.next_turn, 0, cached=19),
            "has its end fetched, and is handed off": partial(cases.next_turn, 2, fetched=19, transferred=21),
        }
        _measure(server.client, "Disaggregated", disaggregated)


def stored_pages(peers: Peers) -> None:
    """A colocated worker computes the prompts itself, so these are kept short, or are computed beforehand."""
    with (
        tempfile.TemporaryDirectory() as store,
        serve(*_FLAGS, "--prefill-workers=0", "--open-admin-routes", f"--hicache-storage={store}") as server,
    ):
        cases = _Cases(server.client)
        stored = token_request(_PAGE_SIZE + 1, 0)
        cases.send(stored)

        def store_hit() -> Callable[[], None]:
            server.client.call("/flush_cache", {})
            return partial(cases.send, stored, store=_PAGE_SIZE)

        colocated: dict[str, Case] = {
            _NO_PAGE: partial(cases.new_prompt, 1),
            "loads a page from the store": store_hit,
            "computes 15 tokens": partial(cases.new_prompt, 16),
            "computes 16, and keeps its end": partial(cases.new_prompt, 17),
        }
        _measure(server.client, "Colocated", colocated)
