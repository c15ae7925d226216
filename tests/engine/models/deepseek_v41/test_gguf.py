"""DeepSeek-V4.1 from GGUF files, laid out as llama.cpp's converter does. `tests/llama_cpp` has its own files."""

from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.refusals import InputError
from tests.engine.checkpoint.test_digests import by_reading
from tests.support import tiny, tiny_gguf, tiny_v41

REQUEST = [(tiny.prompt(40), SequenceParams(max_tokens=4, logprobs=3, prompt_logprobs=3))]
TABLES = "per_layer_token_embd.weight"
NEW_NAMES = {
    "attn.indexer.wk.weight": "indexer.attn_k.weight",
    "attn.indexer.k_norm.weight": "indexer.k_norm.weight",
    "engram.wkv.weight": "engram_kv.weight",
    "engram.q_weight": "engram_gate.weight",
}


def metadata_of(config):
    engram, raw = config.engram, tiny_v41.HUB | {"num_hash_layers": 0}
    primes = [prime for each in engram.hashes.values() for prime in each.primes]
    own = {
        "attention.kv_source_layers": raw["kv_source_layer_ids"],
        "attention.indexer.source_layers": raw["index_source_layer_ids"],
        "attention.indexer.candidate_source_layer": raw["candidate_source_layer_id"],
        "attention.indexer.candidate_top_k_blocks": raw["candidate_topk_blocks"],
        "attention.indexer.candidate_block_size": raw["candidate_block_size"],
        "ple.layers": raw["engram_layer_ids"],
        "ple.ngram_size": raw["engram_max_ngram_size"],
        "ple.heads_per_ngram": raw["engram_n_heads"],
        "ple.layer_multipliers": np.uint64([each.multipliers for each in engram.hashes.values()]).ravel(),
        "ple.head_offsets": [0, *accumulate(primes[:-1])],
        "ple.head_vocab_sizes": primes,
        "embedding_length_per_layer_input": raw["engram_head_dim"],
        "engram.pad_token_id": raw["engram_pad_token_id"],
        "engram.token_map": np.frombuffer(engram.token_classes, np.int32).tolist(),
    }
    shared = tiny_gguf.model_metadata("deepseek41", raw) | tiny_gguf.vocabulary_metadata("joyai-llm")
    return shared | {f"deepseek41.{key}": value for key, value in own.items()}


def convert(folder, table_type=Type.F32):
    """Returns a model for a GGUF file, and saves a checkpoint with the same values in `folder`."""
    config = open_checkpoint(tiny_v41.write_checkpoint(folder), parse_config).config
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    table_names = [f"layers.{layer}.engram.embed.weight" for layer in config.engram.hashes]
    tables = gguf.quantize(torch.cat([weights[name] for name in table_names]).numpy(), table_type)
    values = torch.tensor(gguf.dequantize(tables, table_type)).split(list(config.engram.num_rows.values()))
    weights |= {name: table.clone() for name, table in zip(table_names, values, strict=True)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tensors = {TABLES: tiny_gguf.Stored(tables, table_type)}
    for name, tensor in tiny_gguf.as_converted(weights, config)[0].items():
        if name in table_names or name.endswith("k_weight"):
            continue
        if name.endswith("q_weight"):
            tensor = tensor * weights[name.replace("q_weight", "k_weight")]
        *_, layer, rest = name.split(".", 2)
        their_name = f"blk.{layer}.{NEW_NAMES[rest]}" if rest in NEW_NAMES else tiny_gguf.v4_name(name, 0)
        tensors[their_name] = tiny_gguf.Stored(tensor.numpy(), Type.F32)
    return tiny_gguf.Model(metadata_of(config), tensors, dequantized=str(folder))


@pytest.mark.parametrize("table_type", [Type.F32, Type.BF16, Type.Q8_0], ids=lambda kind: kind.name)
def test_a_file_gives_the_bits_of_the_checkpoint_that_has_its_values(tmp_path, table_type):
    model = convert(tmp_path / "source", table_type)
    paths = (model.write(tmp_path / "file" / "tiny.gguf"), model.dequantized)
    (ours,), (source,) = (tiny.engine(path, cpu_products="float32").generate(REQUEST) for path in paths)
    assert (ours.tokens, ours.logprobs) == (source.tokens, source.logprobs)


def test_a_file_and_a_checkpoint_may_update_each_other(tmp_path):
    model = convert(tmp_path / "source")
    path = model.write(tmp_path / "file" / "tiny.gguf")
    wrapped = {"model_type": "deepseek_v41", "text_config": tiny_v41.HUB | {"model_type": "deepseek_v41_text"}}
    tiny.edit_config(Path(path).parent, **wrapped)
    file, source = (open_checkpoint(each, parse_config) for each in (path, model.dequantized))
    assert file.config.fingerprint_values() == source.config.fingerprint_values()
    assert not any("ignored" in notice for notice in file.file_notices)
    for served, update in (file, source), (source, file):
        assert by_reading(open_update(served, WeightSource(update.path))[0]) == by_reading(update)


@pytest.mark.parametrize(
    ("key", "change", "refusal"),
    [
        ("ple.head_offsets", lambda offsets: offsets[::-1], "must put each layer's heads one after another"),
        ("ple.layer_multipliers", lambda multipliers: multipliers + 2, "multipliers or primes are not those"),
        ("ple.layers", lambda layers: [1.0, 4.5], "ple.layers is not a list of whole numbers"),
        ("ple.layers", lambda layers: [1, 9], r"engram_layer_ids is \[1, 9\], and must be a list of layers below 6"),
        ("engram.token_map", lambda classes: [-1, *classes[1:]], "the tokenizer has 231 classes"),
        ("engram.token_map", lambda classes: classes * 2, "the tokenizer has 520 tokens"),
        ("attention.kv_source_layers", lambda layers: [1], "compress_ratios has 1 for layer 3"),
        (
            TABLES,
            lambda stored: stored._replace(content=stored.content[1:]),
            "has 1,523 rows, and its heads need 1,524",
        ),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, key, change, refusal):
    model = convert(tmp_path / "source")
    entries, key = (model.tensors, key) if key == TABLES else (model.metadata, f"deepseek41.{key}")
    entries[key] = change(entries[key])
    with pytest.raises(InputError, match=refusal):
        open_checkpoint(model.write(tmp_path / "tiny.gguf"), parse_config)
