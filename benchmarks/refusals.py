"""What input costs the router, under a cap on its memory: just past each limit, and at ten times a usual size."""

import json
import time
from collections.abc import Callable

from benchmarks.capped_router import CONTEXT, Router, capped_router
from benchmarks.servers import Peers, cpu_seconds, show
from kvbaton.tools.clients.client import Json
from tests.support import schemas

MEMORY_CAP = 2 * 10**9
_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
_SENTENCE = "The quick brown fox jumps over the lazy dog. "  # ten tokens
# The workers are not measured, so the model has next to no weights.
_SMALL = {"hidden_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16, "num_hidden_layers": 1, "intermediate_size": 16}
_SMALL |= {
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "index_n_heads": 1,
    "index_topk": 16,
}


def _nested(depth: int) -> Json:
    return {"items": _nested(depth - 1)} if depth > 1 else {}


def _with_schema(schema: Json) -> Json:
    return _HELLO | {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _tools(count: int, parameters: Json) -> list[Json]:
    return [{"type": "function", "function": {"name": f"tool{n}", "parameters": parameters}} for n in range(count)]


def _past_each_limit() -> dict[str, tuple[str, Json]]:
    prompt = {"prompt": "Hello", "max_tokens": 1}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps([[]] * 100_000)}}]}
    forced = {"tools": _tools(3, {"description": "x" * 175_000}), "tool_choice": "required"}
    return {
        "body, bytes": (_COMPLETE, {"prompt": "x" * (8 << 20)}),
        "body, depth": (_COMPLETE, prompt | {"user": _nested(201)}),
        "body, arrays": (_COMPLETE, prompt | {"user": [[]] * 100_000}),
        "arguments, arrays": (_CHAT, _HELLO | {"messages": [*_HELLO["messages"], call]}),
        "messages": (_CHAT, _HELLO | {"messages": _HELLO["messages"] * 16_385}),
        "tools": (_CHAT, _HELLO | {"tools": _tools(513, {})}),
        "n": (_COMPLETE, prompt | {"n": 129}),
        "prompts times n": (_COMPLETE, {"prompt": ["Hello"] * 1025}),
        "stop": (_COMPLETE, prompt | {"stop": ["x" * 1024] * 65}),
        "stop_token_ids": (_COMPLETE, prompt | {"stop_token_ids": list(range(1025))}),
        "logit_bias": (_COMPLETE, prompt | {"logit_bias": dict.fromkeys(range(4097), 1)}),
        "cache_salt": (_COMPLETE, prompt | {"cache_salt": "x" * 1025}),
        "logprobs in a reply": (_COMPLETE, prompt | {"n": 128, "logprobs": 20, "max_tokens": 6242}),
        "context, in token ids": (_COMPLETE, {"prompt": [1] * CONTEXT}),
        "context, in prose": (_COMPLETE, {"prompt": _SENTENCE * (CONTEXT // 10 + 1)}),
        "context, in a chat": (_CHAT, {"messages": [{"role": "user", "content": _SENTENCE * (CONTEXT // 10)}]}),
        "context, 8 MB of prose": (_COMPLETE, {"prompt": _SENTENCE * 180_000}),
        "context, 8 MB of spaces": (_COMPLETE, {"prompt": " " * 8_000_000 + _SENTENCE * 3500}),
        "/tokenize": ("/tokenize", {"prompt": _SENTENCE * 53_000}),
        "/detokenize": ("/detokenize", {"tokens": [1] * 524_289}),
        "schema, bytes": (_CHAT, _with_schema({"description": "x" * (256 << 10)})),
        "schema, depth": (_CHAT, _with_schema(_nested(65))),
        "schema, optional properties": (_CHAT, _with_schema(schemas.optional_properties(1025))),
        "forced tools, bytes": (_CHAT, _HELLO | forced),
        "compiling, stack": (_CHAT, _with_schema(schemas.reference_chain(40))),
        "compiling, memory": (_CHAT, _with_schema(schemas.huge())),
        "compiling, time": (_CHAT, _with_schema(schemas.slow())),
    }


def _time_refusals(router: Router) -> None:
    num_slow = 0
    for index, (name, (path, body)) in enumerate(_past_each_limit().items()):
        if name.startswith("compiling"):  # the last of these has ended the probe, and its start is not this one's cost
            router.http.post(_CHAT, json=_with_schema({"const": index})).raise_for_status()
        content = json.dumps(body).encode()
        router.reset_peak()
        began = time.perf_counter()
        response = router.http.post(path, content=content)
        seconds = time.perf_counter() - began
        if response.status_code not in (400, 413):
            raise SystemExit(f"{name}: {response.status_code}, {response.text[:200]}")
        num_slow += seconds > 1
        reason = response.json()["error"]["message"][:70]
        show(f"Past the limit: {name}", f"{seconds:.2f} s, {router.peak_mb():.0f} MB  ({reason})")
    show("Refusals that took more than a second (target: none)", str(num_slow))


def _conversation(scale: int) -> Json:
    turn = [{"role": role, "content": _SENTENCE * 60} for role in ("assistant", "user")]
    return {"messages": turn * 10 * scale, "max_tokens": 1}


def _schema(scale: int) -> Json:
    names = [f"field{index}" for index in range(50 * scale)]
    properties = {name: {"type": "string", "description": _SENTENCE} for name in names}
    return _with_schema({"type": "object", "properties": properties, "required": names})


def _logprobs(scale: int) -> Json:
    return _HELLO | {"max_tokens": 200 * scale, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


def _cost(router: Router, body: Json) -> float:
    """The router's CPU seconds. A long prompt is dropped once it has gone to a worker, whose time is not at issue."""
    before = cpu_seconds([router.process, *router.process.children()])
    with router.http.stream("POST", _CHAT, json=body | {"stream": body["max_tokens"] == 1}) as response:
        response.raise_for_status()
        if body["max_tokens"] > 1:
            response.read()
    router.http.get("/health")  # answered after the submission
    return cpu_seconds([router.process, *router.process.children()]) - before


def _time_growth(router: Router, name: str, make: Callable[[int], Json], repeats: int) -> None:
    """CPU time is counted in hundredths of a second, so the usual size is repeated ten times as often."""
    seconds, peaks = [], []
    for scale in (1, 10):
        router.reset_peak()
        bodies = [make(scale) for _ in range(repeats * 10 // scale)]
        for index, body in enumerate(bodies):
            if "response_format" in body:  # so that each is compiled
                body["response_format"]["json_schema"]["schema"]["title"] = str(index)
        seconds.append(sum(_cost(router, body) for body in bodies) / len(bodies))
        peaks.append(router.peak_mb())
    time_figure = f"{1000 * seconds[0]:.0f} to {1000 * seconds[1]:.0f} ms ({seconds[1] / seconds[0]:.1f}x)"
    show(f"Ten times {name}", f"{time_figure}, {peaks[0]:.0f} to {peaks[1]:.0f} MB ({peaks[1] / peaks[0]:.2f}x)")


def refusals(peers: Peers) -> None:
    with capped_router(MEMORY_CAP, _SMALL, "--prefill-workers=0", "--threads=1") as router:
        router.http.post(_CHAT, json=_with_schema({"const": "warm"})).raise_for_status()
        router.reset_peak()
        show("The idle router", f"{router.peak_mb():.0f} MB")
        _time_growth(router, "a schema of 50 fields", _schema, repeats=3)
        _time_growth(router, "200 tokens with 20 logprobs", _logprobs, repeats=1)
        _time_growth(router, "a chat of 12,000 tokens", _conversation, repeats=2)
        _time_refusals(router)
