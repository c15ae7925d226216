"""`kvbaton verify`: sends the same probes down every path and link of a live deployment, and compares every bit."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

from kvbaton.engine.options import DEFAULT_CHUNK_SIZES
from kvbaton.refusals import InputError
from kvbaton.tools.clients.client import Client, Json

_NEW_TOKENS = 24
_COUNTS = ("transferred_tokens", "recomputed_tokens", "accepted_tokens", "drafted_tokens")
_TEXT = (
    "A relay team is only as fast as its hand-offs. The first runner carries the baton around the bend, the second "
    "starts before it arrives, and for a few strides both hold it. If it falls, nobody remembers who ran well. "
)
_PROBES_PER_LINK = 2  # the first also has to connect, so it takes another to show the rate
_FIRST_TURN_TOKENS = 2  # after a prompt of one page, so that the decode worker completes that page
_START_WAIT_S = 10.0  # for a worker that has only just joined to answer the router


class _Probe(NamedTuple):
    body: Json
    expected: Json  # the reply that the request got alone


def _prompts(client: Client, deployment: Json) -> list[list[int]]:
    """Returns prompts that end around a page's edge, and one past the indexer's top-k, so every page field matters."""
    page = int(deployment["fingerprint"]["page_size"])
    topk = int(deployment["fingerprint"]["index_topk"])
    topk = topk or DEFAULT_CHUNK_SIZES["cpu"]  # without an indexer, past a chunk will do
    longest = client.model["max_model_len"] - _NEW_TOKENS
    if longest < 2:  # a prompt's last token is never handed off
        raise InputError(f"the probes need a context of at least {_NEW_TOKENS + 2} tokens")
    try:
        tokens = client.call("/tokenize", {"prompt": _TEXT})["tokens"]
    except OSError:  # a checkpoint without a tokenizer
        tokens = random.Random(0).choices(range(32), k=50)
    wanted_lengths = (2, 2 * page, 2 * page + 1, 2 * page + 2, topk + page + 5)
    lengths = sorted({min(length, longest) for length in wanted_lengths})
    return [[tokens[(7 * length + i) % len(tokens)] for i in range(length)] for length in lengths]


def _settled_deployment(client: Client) -> Json:
    client.call("/v1/models")  # this fails, with the reason, if nothing can be served
    deadline = time.monotonic() + _START_WAIT_S
    while True:
        deployment = client.call("/workers")
        is_settled = all(worker["state"] != "starting" for worker in deployment["workers"])
        if is_settled or time.monotonic() > deadline:
            return deployment
        time.sleep(0.2)


def _format_rate(bytes_per_second: float | None) -> str:
    if bytes_per_second is None:
        return "an unknown rate"
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.1f} GB/s"
    return f"{bytes_per_second / 1e6:.1f} MB/s"


def _should_serve(worker: Json) -> bool:
    """A worker that drains or has old weights is left out. One that is starting or lost has dead links."""
    if worker["state"] == "ready":
        return bool(worker["has_current_weights"])
    return worker["state"] in ("starting", "lost")


class _Verification:
    """Runs the checks, prints what each finds, and counts the failures."""

    def __init__(self, client: Client, deployment: Json) -> None:
        self._client = client
        self._deployment = deployment
        # Draft counts repeat only if every decode worker drafts in the same way, at a fixed depth.
        drafting = {worker["speculation"] for worker in deployment["workers"] if worker["role"] == "decode"}
        self.compares_drafts = len(drafting) == 1 and not drafting.pop().endswith("auto")
        self.num_differences = 0
        self.num_links = 0
        self.num_dead_links = 0
        self.num_dead_fetches = 0

    def check_paths(self) -> list[_Probe]:
        """Sends the probes alone, batched and warm. Returns them, shortest first."""
        common = {"max_tokens": _NEW_TOKENS, "logprobs": 3, "seed": 7, "ignore_eos": True, "return_token_ids": True}
        prompts = _prompts(self._client, self._deployment)
        bodies: list[Json] = [
            common | {"prompt": prompt, "temperature": temperature} for prompt in prompts for temperature in (0, 0.8)
        ]
        # A new salt makes a probe cold, whatever the caches hold. The warm pass repeats the first pass's salt.
        first_salt = uuid.uuid4().hex
        alone = self._send_all("alone", bodies, first_salt, concurrency=1)
        probes = list(map(_Probe, bodies, alone))
        self._compare_all(probes, self._send_all("batched", bodies, uuid.uuid4().hex, concurrency=len(bodies)))
        self._compare_all(probes, self._send_all("warm", bodies, first_salt, concurrency=1))
        return probes

    def check_links(self, probes: list[_Probe]) -> None:
        """Sends through each pair of a prefill and a decode worker the longest probe that both have room for."""
        workers = list(filter(_should_serve, self._deployment["workers"]))
        prefills = [worker for worker in workers if worker["role"] == "prefill"]
        decodes = [worker for worker in workers if worker["role"] == "decode"]
        if not prefills:
            print("link     none to try: the deployment has no prefill worker")
        for prefill, decode in product(prefills, decodes):
            longest = min(prefill["max_model_len"], decode["max_model_len"]) - _NEW_TOKENS
            fitting = [probe for probe in probes if len(probe.body["prompt"]) <= longest]
            self._check_link(prefill, decode, fitting[-1] if fitting else probes[0])

    def _send_all(self, path: str, bodies: list[Json], salt: str, concurrency: int) -> list[Json]:
        salted = [body | {"cache_salt": f"{salt}{index}"} for index, body in enumerate(bodies)]
        with ThreadPoolExecutor(concurrency) as threads:
            replies = list(threads.map(lambda body: self._client.call("/v1/completions", body), salted))
        totals = {name: sum(reply["stats"][name] for reply in replies) for name in _COUNTS}
        cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
        print(
            f"{path:8} {len(bodies)} probes: {cached} tokens cached, {totals['transferred_tokens']} transferred, "
            f"{totals['recomputed_tokens']} recomputed; "
            f"{totals['accepted_tokens']} of {totals['drafted_tokens']} drafts"
        )
        if totals["recomputed_tokens"]:
            print("  WARNING: decode recomputed tokens, so copies are failing; see kv_transfer_failures_total")
        return replies

    def _check_link(self, prefill: Json, decode: Json, probe: _Probe) -> None:
        ids = (prefill["id"], decode["id"])
        replies, problem = self._send_through(prefill, decode, probe)
        links = self._client.call("/workers?refresh=true")["links"]
        link: Json = next((each for each in links if (each["prefill"], each["decode"]) == ids), {})
        heading = f"link     {prefill['id']} -> {decode['id']}: {link.get('transport') or 'no transport'}"
        self.num_links += 1
        if problem:
            self.num_dead_links += 1
            print(f"{heading}, DEAD: {link.get('error') or problem}")
        else:
            num_tokens = sum(reply["stats"]["transferred_tokens"] for reply in replies)
            print(f"{heading}, {num_tokens} tokens at {_format_rate(link.get('bytes_per_second'))}")
        for reply in replies:
            self._compare(probe, reply)
        if not problem:
            self._check_fetch(prefill["id"], decode["id"], probe)

    def _check_fetch(self, prefill_id: str, decode_id: str, probe: _Probe) -> None:
        """Tries a link backwards, with a second turn whose first page only the decode worker has."""
        page = int(self._deployment["fingerprint"]["page_size"])
        if len(probe.body["prompt"]) < page + _FIRST_TURN_TOKENS:
            return  # no whole page fits
        headers = {"x-kvbaton-workers": f"{prefill_id},{decode_id}"}
        salt = {"cache_salt": uuid.uuid4().hex}
        prompt = probe.body["prompt"][:page]
        first_turn = probe.body | salt | {"prompt": prompt, "max_tokens": _FIRST_TURN_TOKENS}
        answer = self._client.call("/v1/completions", first_turn, headers)["choices"][0]["token_ids"]
        second_turn = probe.body | {"prompt": prompt + answer}
        num_failures_before = self._num_fetch_failures(prefill_id)
        reply = self._client.call("/v1/completions", second_turn | salt, headers)
        heading = f"fetch    {decode_id} -> {prefill_id}"
        if self._num_fetch_failures(prefill_id) > num_failures_before:
            self.num_dead_fetches += 1
            print(f"{heading}: DEAD: {prefill_id} got no answer, or no sound pages, from {decode_id}")
        else:
            print(f"{heading}: {reply['stats']['fetched_tokens']} tokens")
        cold = self._client.call("/v1/completions", second_turn | {"cache_salt": uuid.uuid4().hex}, headers)
        self._compare(_Probe(second_turn, cold), reply)

    def _num_fetch_failures(self, worker_id: str) -> int:
        workers = self._client.call("/workers?refresh=true")["workers"]
        return sum(worker["kv_fetch_failures_total"] for worker in workers if worker["id"] == worker_id)

    def _send_through(self, prefill: Json, decode: Json, probe: _Probe) -> tuple[list[Json], str | None]:
        """Returns the replies, and the reason if a probe's pages did not pass from the one worker to the other."""
        replies: list[Json] = []
        for worker in (prefill, decode):
            if worker["state"] != "ready":
                return replies, f"the router gets no answer from {worker['id']} at {worker['host']}:{worker['port']}"
        headers = {"x-kvbaton-workers": f"{prefill['id']},{decode['id']}"}
        for _ in range(_PROBES_PER_LINK):
            try:
                reply = self._client.call("/v1/completions", probe.body | {"cache_salt": uuid.uuid4().hex}, headers)
            except OSError as error:
                return replies, str(error)
            replies.append(reply)
            if (reply["stats"]["prefill_worker"], reply["stats"]["decode_worker"]) != (prefill["id"], decode["id"]):
                return replies, "no page was handed off"
        return replies, None

    def _compare_all(self, probes: list[_Probe], replies: list[Json]) -> None:
        for probe, reply in zip(probes, replies, strict=True):
            self._compare(probe, reply)

    def _compare(self, probe: _Probe, reply: Json) -> None:
        expected_choice = probe.expected["choices"][0]
        choice = reply["choices"][0]
        differing = [name for name in ("token_ids", "logprobs") if choice[name] != expected_choice[name]]
        if self.compares_drafts:
            counts = ("drafted_tokens", "accepted_tokens")
            differing += [name for name in counts if reply["stats"][name] != probe.expected["stats"][name]]
        if differing:
            self.num_differences += 1
            request = f"{len(probe.body['prompt'])} tokens, temperature {probe.body['temperature']}"
            print(f"  DIFFERENT {', '.join(differing)}: {request}")


def verify(client: Client) -> bool:
    """Returns whether every path gave the same bits, and every link moved pages."""
    verification = _Verification(client, _settled_deployment(client))
    probes = verification.check_paths()
    verification.check_links(probes)
    if verification.num_dead_links:
        print(f"FAILED: {verification.num_dead_links} of {verification.num_links} links moved nothing")
    if verification.num_dead_fetches:
        print(f"FAILED: {verification.num_dead_fetches} of {verification.num_links} links moved nothing backwards")
    if verification.num_differences:
        print("FAILED: the path changed an answer")
    if verification.num_dead_links or verification.num_dead_fetches or verification.num_differences:
        return False
    note = "" if verification.compares_drafts else " (accept counts were not compared: the draft depth is not fixed)"
    print(f"OK: every path gave the same bits{note}")
    return True
