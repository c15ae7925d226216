"""What trainers and evaluators read: `/generate`, the kinds of logprobs, and routed experts."""

import base64

import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from tests.support import tiny
from tests.support.deploy import body
from tests.support.oracle import oracle


@pytest.fixture(scope="module")
def model(checkpoints):
    return oracle(checkpoints["deepseek"])


def generate(api, prompt, more=(), **params):
    params = {"max_new_tokens": 12, "temperature": 0.7, "ignore_eos": True} | params
    return api.complete(
        {"input_ids": prompt, "sampling_params": params, "return_logprob": True, **dict(more)}, "/generate"
    )


def test_generate_gives_a_completions_bits_whole_and_streamed(pair):
    request = body(30, top_k=20, top_p=0.9)
    completion = pair.complete(request)
    (choice,) = completion["choices"]
    params = {"max_new_tokens": 12, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "sampling_seed": request["seed"]}
    fields = {"input_ids": request["prompt"], "return_logprob": True, "top_logprobs_num": 2}
    fields["sampling_params"] = params | {"ignore_eos": True, "spaces_between_special_tokens": False}
    reply = pair.complete(fields, "/generate")
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"]) == (choice["text"], choice["token_ids"])
    pairs = zip(choice["logprobs"]["token_logprobs"], choice["token_ids"], strict=True)
    assert meta["output_token_logprobs"] == [[value, token, None] for value, token in pairs]
    assert meta["input_token_logprobs"] == [[None, request["prompt"][-1], None]]
    assert [len(top) for top in meta["output_top_logprobs"]] == [2] * 12
    assert (meta["finish_reason"], meta["prompt_tokens"]) == ({"type": "length", "length": 12}, 30)
    assert (meta["weight_version"], meta["system_fingerprint"]) == ("default", completion["system_fingerprint"])
    assert meta["stats"]["ignored_fields"] == ["sampling_params.spaces_between_special_tokens"]
    with pair.stream(fields, "/generate") as events:
        *earlier, last = events
    assert [event["output_ids"] for event in earlier] == [reply["output_ids"][:count] for count in range(1, 12)]
    assert last["meta_info"]["output_token_logprobs"] == meta["output_token_logprobs"] and last["text"] == reply["text"]

    stop = reply["output_ids"][4]
    fields["sampling_params"]["stop_token_ids"] = [stop]
    assert pair.complete(fields, "/generate")["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert pair.http.get("/health_generate").status_code == 200
    info = pair.http.get("/server_info").json()
    assert (info["version"], info["system_fingerprint"]) == (
        pair.http.get("/version").json()["version"],
        meta["system_fingerprint"],
    )


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "text"),
        ({"input_ids": [999]}, "input_ids"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -1}}, "sampling_params.max_new_tokens"),
        ({"text": "a", "sampling_params": {"max_new_tokens": 9999}}, "sampling_params.max_new_tokens"),
        ({"text": "a", "sampling_params": {"stop_token_ids": [1, "a"]}}, "sampling_params.stop_token_ids[1]"),
        ({"text": "a", "sampling_params": {"regex": "("}}, "sampling_params.regex"),
        ({"text": "a", "sampling_params": {"ebnf": "root ::= 'a'"}}, "sampling_params.ebnf"),
        ({"text": ["a", "b"], "rid": ["only one"]}, "rid"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": [0, 0]}, "logprob_start_len"),
        ({"text": "a", "return_routed_experts": True}, "return_routed_experts"),
    ],
)
def test_a_bad_generate_names_its_field(pair, fields, blamed):
    response = pair.http.post("/generate", json=fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, blamed)


def test_processed_logprobs_are_those_after_transformers_own_processors(pair, reference, model):
    settings = {"temperature": 0.6, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3}
    request = body(20, 30, logprobs=20, logprobs_mode="processed_logprobs", return_tokens_as_token_ids=True, **settings)
    (reply,) = reference.check(pair, [request])
    (choice,) = reply["choices"]
    processors = logits_process.LogitsProcessorList(
        [
            logits_process.RepetitionPenaltyLogitsProcessor(1.3),
            logits_process.TemperatureLogitsWarper(0.6),
            logits_process.TopKLogitsWarper(9),
            logits_process.TopPLogitsWarper(0.8),
            logits_process.MinPLogitsWarper(0.1),
        ]
    )
    assert choice["prompt_token_ids"] == request["prompt"]
    tokens = torch.tensor([request["prompt"] + choice["token_ids"]])
    logits = model(tokens).logits
    for length, top in enumerate(choice["logprobs"]["top_logprobs"], 20):
        row = processors(tokens[:, :length], logits[:, length - 1])[0].log_softmax(0)
        kept = {f"token_id:{token}": row[token].item() for token in row.isfinite().nonzero()[:, 0].tolist()}
        assert top == pytest.approx(kept, abs=2e-4)
    assert pair.complete(request | {"logprobs_mode": "raw_logprobs"})["choices"][0]["token_ids"] == choice["token_ids"]


def test_prompt_logprobs_have_vllms_shape_and_transformers_values(pair, model):
    request = body(40, prompt_logprobs=2, logprob_start_len=20, echo=True, logprobs=1)
    (choice,) = pair.complete(request)["choices"]
    rows, scored = model(torch.tensor([request["prompt"]])).logits[0].log_softmax(-1), choice["prompt_logprobs"]
    assert scored[:21] == choice["logprobs"]["token_logprobs"][:21] == [None] * 21
    assert (len(scored), len(choice["logprobs"]["tokens"])) == (40, 52)
    for row, token, entries in zip(rows[20:], request["prompt"][21:], scored[21:], strict=False):
        ranked = row.argsort(descending=True).tolist()
        assert {int(id): each["rank"] for id, each in entries.items()} == {
            id: ranked.index(id) + 1 for id in (token, *ranked[:2])
        }
        assert entries[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
    chat = {
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 2,
        "prompt_logprobs": 0,
        "return_token_ids": True,
    }
    whole = pair.complete(chat, "/v1/chat/completions")
    assert [int(*entries) for entries in whole["prompt_logprobs"][1:]] == whole["prompt_token_ids"][1:]
    with pair.stream(chat, "/v1/chat/completions") as events:
        assert [event["prompt_logprobs"] for event in events if "prompt_logprobs" in event] == [
            whole["prompt_logprobs"]
        ]


def test_scoring_computes_a_shared_prefix_once_and_none_of_it_on_decode(pair):
    def computed():
        return np.array([pair.metric("prefill_tokens_total", role) for role in ("prefill", "decode")])

    prefix, before = tiny.prompt(1000, seed=18), computed()
    sampled = [generate(pair, prefix, sampling_seed=seed) for seed in range(4)]
    assert list(computed() - before) == [999 + 3 * 7, 0]
    prompts = [prefix + reply["output_ids"] for reply in sampled]
    for new_tokens in 0, 2:
        before = computed()
        more = {"logprob_start_len": 999, "cache_salt": f"cold {new_tokens}"}
        for reply, scored in zip(sampled, generate(pair, prompts, more, max_new_tokens=new_tokens), strict=True):
            assert scored["meta_info"]["input_token_logprobs"][1:] == reply["meta_info"]["output_token_logprobs"]
            assert len(scored["output_ids"]) == new_tokens and scored["meta_info"]["cached_tokens"] <= 992
        on_prefill, on_decode = computed() - before
        assert 1000 < on_prefill < 1100 and on_decode == 0


def their_experts(model, tokens):
    chosen = []
    layers = [layer.mlp.experts for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values)) for layer in layers
    ]
    model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).numpy()


def decoded(text, shape):
    return np.frombuffer(base64.b64decode(text), "<i4").reshape(-1, *shape)


@pytest.mark.parametrize(("variant", "options"), [("deepseek", {"tp_slices": 2}), ("v4", {"page_size": 128})])
def test_routed_experts_are_transformers_on_every_path(deploy, checkpoints, variant, options):
    cluster = deploy(variant, decode=({}, {}), enable_return_routed_experts=True, **options)
    model, shape = oracle(checkpoints[variant]), cluster.http.get("/server_info").json()["routed_experts_shape"]
    for worker in cluster.decodes:
        worker.set(step_delay=0.03)
    request = body(150, max_tokens=60, return_routed_experts=True)
    with cluster.stream(request) as events:  # by a hand-off, and through a worker's death
        pieces = [next(events)]
        cluster.busy("decode").kill()
        pieces += events
    assert pieces[-1]["stats"]["migrations"] == 1
    streamed = np.concatenate([decoded(piece["choices"][0]["routed_experts"], shape) for piece in pieces])
    reply = generate(
        cluster, request["prompt"], {"return_routed_experts": True}, max_new_tokens=60, sampling_seed=request["seed"]
    )
    assert reply["meta_info"]["cached_tokens"] >= 128  # and from a cache
    assert np.array_equal(decoded(reply["meta_info"]["routed_experts"], shape), streamed)
    theirs = their_experts(model, request["prompt"] + reply["output_ids"][:-1])
    num_dense = shape[0] - theirs.shape[1]
    assert np.array_equal(streamed[:, num_dense:], theirs) and not streamed[:, :num_dense].any()
