"""A GGUF file with every type in it, on every path: no bit of an answer or a draft changes."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from gguf import GGMLQuantizationType as Type

from kvbaton import LLM, SamplingParams
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import ROOT, tiny, tiny_gguf
from tests.support.deploy import WORKER, Cluster, Reference, Served, body, flags
from tests.support.hub import mock_hub
from tests.support.sizing import sizes
from tests.support.tiny_gguf import Stored

GREEDY = SequenceParams(max_tokens=24, logprobs=3)
STYLES = (GREEDY, replace(GREEDY, temperature=1, seed=1))
REQUESTS = [(tiny.prompt(length), params) for length in (1, 9, 41, 70) for params in STYLES]
SAMPLED = SamplingParams(max_tokens=16, temperature=0.7, seed=1, logprobs=2, ignore_eos=True)


def bits(answers):
    return [(answer.tokens, answer.logprobs, answer.drafts) for answer in answers]


@pytest.mark.parametrize(
    ("variant", "page_size", "small_pool"), [("glm", 8, 128), pytest.param("v4", 128, 384, marks=pytest.mark.slow)]
)
def test_batches_chunks_threads_and_retraction_change_nothing(converted, variant, page_size, small_pool):
    _, path = converted(variant)
    outgrowing_a_page = [(tiny.prompt(length), replace(GREEDY, max_tokens=120)) for length in (70, 75, 80)]
    requests = REQUESTS if variant == "glm" else outgrowing_a_page
    alone = tiny.engine(path, page_size=page_size, max_running_requests=1, disable_radix_cache=True).generate(requests)
    assert 0 < sum(answer.counts.accepted_tokens for answer in alone) < sum(a.counts.drafted_tokens for a in alone)
    together = tiny.engine(path, page_size=page_size, threads=2).generate(requests)
    crowded = tiny.engine(path, page_size=page_size, max_total_tokens=small_pool, chunked_prefill_size=7)
    retracted = crowded.generate(requests)
    assert bits(together) == bits(retracted) == bits(alone)
    assert sum(answer.counts.retractions for answer in retracted) > 0


def test_a_gguf_file_drafts_for_another(converted):
    (_, target), (_, draft) = converted("glm"), converted("kimi")
    plain = tiny.engine(target, speculative_algorithm="none").generate(REQUESTS[:4])
    drafted = tiny.engine(target, speculative_draft_model_path=draft).generate(REQUESTS[:4])
    assert [answer.logprobs for answer in drafted] == [answer.logprobs for answer in plain]
    assert all(answer.counts.drafted_tokens for answer in drafted)


def test_the_hand_off_and_ranks_give_one_workers_bits(converted, tmp_path_factory):
    _, path = converted("glm")
    with (
        Reference(tmp_path_factory.mktemp("reference"), path, tp_slices=2) as reference,
        Cluster(tmp_path_factory.mktemp("cluster"), path, prefill=(), decode=(), tp_slices=2) as cluster,
    ):
        workers = [cluster.add_ranks("prefill", pp_size=2), cluster.add_ranks("decode", tp_size=2)]
        cluster.wait_for(*(leader for worker in workers for leader in worker.leaders))
        replies = reference.check(cluster, [body(length) for length in (9, 45, 70)])
        assert all(reply["stats"]["transferred_tokens"] for reply in replies)
        assert sum(reply["stats"]["accepted_tokens"] for reply in replies) > 0
        # The router was given no model, and has the tokenizer and the template from a worker.
        chat = {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 1}
        assert cluster.complete(chat, "/v1/chat/completions")["usage"]["prompt_tokens"] == 19


@pytest.mark.slow
def test_serve_takes_a_tag_and_an_update_and_runs_experts_in_parallel(converted, tmp_path, monkeypatch):
    _, path = converted("glm")
    newer = tiny_gguf.write(tmp_path / "newer", "glm", seed=1)
    (tmp_path / "repository").mkdir()
    shutil.copyfile(path, tmp_path / "repository" / "tiny-Q4_K_M.gguf")
    request = body(30)
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push("someone/tiny", tmp_path / "repository")
        more = ["--open-admin-routes", "--dp-size=2"]
        with Served(tmp_path, "someone/tiny:Q4_K_M", *flags(WORKER), *more) as server:
            before = server.complete(request)
            server.update(newer)
            after = server.complete(request)
    assert before["model"] == "someone/tiny:Q4_K_M"
    for model, reply in (path, before), (newer, after):
        (tmp_path / reply["id"]).mkdir()
        with Reference(tmp_path / reply["id"], model) as reference:
            assert reference.complete(request)["choices"] == reply["choices"]


def answer(llm):
    (output,) = llm.generate([tiny.prompt(9)], SAMPLED, use_tqdm=False)
    return output.outputs[0].token_ids, output.outputs[0].logprobs


def test_llm_updates_between_gguf_and_safetensors_and_keeps_its_mtp_layer(converted, tmp_path):
    model, path = converted("glm flash")
    # An update keeps the served model's arithmetic, which a safetensors checkpoint would not have by default.
    options = {"threads": 1, "max_total_tokens": 1024, "dtype": "float32", "cpu_products": "int8"}
    newer = tiny_gguf.convert(tmp_path / "source", "glm flash", seed=1, **tiny.NO_MTP)
    newer_path = newer.write(tmp_path / "newer.gguf")
    llm = LLM(path, **options)
    first = answer(llm)
    for update in newer_path, newer.dequantized, model.dequantized:
        assert llm.update_weights(update)
        assert answer(llm) == answer(LLM(update, **options)) != first

    infinite = np.tile(np.array([0, 0x7C] + [1] * 32, np.uint8), (tiny.VOCABULARY, 8))
    newer.tensors["output.weight"] = Stored(infinite, Type.Q8_0)
    with pytest.raises(ValueError, match=r"lm_head\.weight has NaN or infinity"):
        llm.update_weights(newer.write(Path(newer_path)))
    with pytest.raises(ValueError, match="has model_type 'deepseek_v3'"):
        llm.update_weights(converted("v3")[1])
    assert llm.update_weights(path) and answer(llm) == first


def q4_k_m_type(name, shape):
    if len(shape) == 1 or name.endswith("mlp.gate.weight"):
        return Type.F32
    if shape[-1] % 256:
        return Type.Q5_0
    has_more_bits = name == "lm_head.weight" or ("down_proj" in name and int(name.split(".")[2]) % 2)
    return Type.Q6_K if has_more_bits else Type.Q4_K


def write_flash_header(path):
    """Writes the header of GLM-4.7-Flash in Q4_K_M, with its published shapes, before a hole of the weights' size."""
    raw = transformers.Glm4MoeLiteConfig().to_dict() | {"num_nextn_predict_layers": 1}
    config = parse_config(raw, [f"model.layers.{layer}.self_attn.k_b_proj.weight" for layer in range(48)])
    metadata = tiny_gguf.model_metadata("deepseek2", raw) | tiny_gguf.vocabulary_metadata("glm4")
    writer = tiny_gguf.start_writer(path, metadata)
    total = 0
    for name, shape in config.tensor_shapes.items():
        if ".experts.0." in name:
            name, shape = name.replace(".experts.0.", ".experts."), (config.n_routed_experts, *shape)
        elif ".experts." in name:
            continue
        kind = q4_k_m_type(name, shape)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        num_bytes = math.prod(shape) // block_size * block_bytes
        writer.add_tensor_info(tiny_gguf.mla_name(name), shape, np.float32, num_bytes, raw_dtype=kind)
        total += num_bytes + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)


def test_the_shipped_config_leaves_a_workstation_room_to_spare(tmp_path):
    write_flash_header(tmp_path / "flash.gguf")
    file_gb = (tmp_path / "flash.gguf").stat().st_size / 1e9
    figures = sizes(
        f"--config={ROOT}/configs/glm-4.7-flash-gguf.yaml", f"--model-path={tmp_path}", "--device-memory=32"
    )
    assert 18 < file_gb < figures["weights per rank"] < 1.03 * file_gb
    assert figures["pool capacity"] >= 32768
    assert figures["weights per rank"] + 2 * figures["pool capacity"] * figures["bytes per token"] / 1e9 < 25
