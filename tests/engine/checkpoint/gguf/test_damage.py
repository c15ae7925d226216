"""A file that is cut, inconsistent or of another kind gets one quick error, and takes little memory."""

import re
import struct
import tempfile
import tracemalloc
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.gguf.header import MAX_HEADER_BYTES, Strings, check_tensors, read_header
from kvbaton.engine.models.registry import parse_config
from kvbaton.refusals import InputError
from tests.support import tiny_gguf
from tests.support.tiny_gguf import Model, Stored

SEEDED = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def open_whole(path):
    checkpoint = open_checkpoint(str(path), parse_config)
    checkpoint.text_files()
    return checkpoint


def refusal(path):
    with pytest.raises(InputError) as caught:
        open_whole(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def start(num_tensors=0, num_keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, num_tensors, num_keys)


def test_the_header_is_what_the_package_reads_however_it_is_cut_into_chunks(converted):
    _, path = converted("v4")
    theirs = GGUFReader(path)
    content = Path(path).read_bytes()
    for size in 1, 13, len(content):
        header = read_header(content[first : first + size] for first in range(0, len(content), size))
        assert list(header.tensors.items()) == [
            (each.name, (tuple(reversed(each.shape)), each.tensor_type, each.data_offset)) for each in theirs.tensors
        ]
        assert header.metadata.keys() == {key for key in theirs.fields if not key.startswith("GGUF.")}
        for key, value in header.metadata.items():
            if isinstance(value, float):  # it is the shortest decimal that rounds to the file's float32
                value = np.float32(value)
            found = value.decode() if isinstance(value, Strings) else np.asarray(value).tolist()
            assert found == theirs.fields[key].contents()


def test_a_file_that_is_cut_anywhere_is_refused(converted, tmp_path):
    content = Path(converted("glm")[1]).read_bytes()
    for length in [*range(0, 12_000, 97), len(content) // 2, len(content) - 33]:
        (tmp_path / "cut.gguf").write_bytes(content[:length])
        assert f"{tmp_path}/cut.gguf: it is cut short" in refusal(tmp_path / "cut.gguf")


def test_a_file_that_is_cut_after_it_was_opened_is_refused_as_it_is_read(editable, tmp_path):
    path = Path(editable().write(tmp_path / "tiny.gguf"))
    read = open_whole(path).source.open()
    path.write_bytes(b"")
    with pytest.raises(InputError, match="has been cut short"):
        read("lm_head.weight", ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "of GGUF version 1"),
        (start(num_tensors=2**62), "claims 4,611,686,018,427,387,904 tensors"),
        (start(num_keys=2**62), "keys, and the limit is"),
        (start(0, 1) + struct.pack("<Q", 2**40), "bytes in a name"),
        (start(0, 1) + string("a") + struct.pack("<IQ", 8, 2**40), "more than 64 MiB"),
        (start(0, 1) + string("a") + struct.pack("<IIQ", 9, 10, 2**61), "more than 64 MiB"),
        (start(0, 1) + string("a") + struct.pack("<IIQ", 9, 8, 2**40), "strings, and the limit is"),
        (start(0, 1) + string("a") + struct.pack("<IIQQ", 9, 8, 2, 2**63), "more than 64 MiB"),
        (start(0, 1) + string("a") + struct.pack("<IIQ", 9, 9, 1), "a has a value of type 9"),
        (start(0, 1) + string("a\nb"), "it has the name"),
        (start(0, 2), "has  twice"),
        (start(0, 1) + string("general.alignment") + struct.pack("<II", 4, 0), "not a power of two"),
        (start(1) + string("a") + struct.pack("<I", 2**31), "dimensions for a"),
        (start(1) + string("a") + struct.pack("<IQ", 1, 0), "a is empty"),
        (start(1) + string("a") + struct.pack("<IQIQ", 1, 1, 0, 7), "a is not aligned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_claim_of_a_large_files_header_is_believed(tmp_path, content, message):
    with (tmp_path / "large.gguf").open("wb") as file:
        file.write(content)
        file.truncate(16 * MAX_HEADER_BYTES)
    tracemalloc.start()
    try:
        assert message in refusal(tmp_path / "large.gguf")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (struct.pack("<IQIQ", 1, 8, 0, 32), "b overlaps"),
        (struct.pack("<IQIQ", 1, 100, 12, 64), "rows of 100, which are not whole blocks of Q4_K"),
        (struct.pack("<IQQIQ", 2, 2**63, 2**63, 0, 64), "cut short"),
        (struct.pack("<IQIQ", 1, 256, 139, 64), r"IQ4_K \(such as b\), which are not supported; choose .* Q4_K"),
    ],
    ids=["overlap", "part of a block", "overflow", "ik_llama.cpp's type"],
)
def test_a_tensor_must_have_a_place_of_its_own_and_a_known_type(second, message):
    content = start(2) + string("a") + struct.pack("<IQIQ", 1, 16, 0, 0) + string("b") + second
    with pytest.raises(InputError, match=message):
        check_tensors(read_header(iter([content])).tensors, 1 << 20)


@pytest.mark.parametrize(
    ("variant", "key", "value", "message"),
    [
        ("v3", "general.architecture", "llama", "its architecture is 'llama', not one of deepseek2"),
        ("v3", "deepseek2.block_count", None, "deepseek2.block_count is missing"),
        ("v3", "deepseek2.block_count", "4", "block_count is not a whole number"),
        ("v3", "deepseek2.block_count", 2**31, "1 to 512 are supported"),
        ("v3", "deepseek2.block_count", 3, r"has the tensor blk\.3\.\S+ but only 3 blocks"),
        ("v3", "deepseek2.block_count", 5, "nextn.*, but its first 4 blocks are no MTP layers"),
        ("v3", "deepseek2.nextn_predict_layers", None, "its first 4 blocks are no MTP layers"),
        ("v3", "deepseek2.expert_count", 2**31, "experts in all, and the limit is"),
        ("v3", "deepseek2.expert_count", 4, "not a stack of 4 experts"),
        ("v3", "deepseek2.embedding_length", 512, r"is \[263, 256\], but its config says \[263, 512\]"),
        ("v3", "deepseek2.expert_gating_func", 1, "scoring_func is 'softmax'"),
        ("v3", "deepseek2.rope.scaling.type", "linear", "type is 'linear', and only 'yarn'"),
        ("v3", "deepseek2.rope.scaling.factor", float("nan"), "factor is not a finite number"),
        ("v3", "deepseek2.attention.temperature_scale", 0.1, "temperature_scale, which is not supported"),
        ("v3", "split.count", 3, "it is part 1 of 3, but its name makes it part 1 of 1"),
        ("v3", "split.tensors.count", 3, "promises 3 tensors"),
        ("v3", "tokenizer.ggml.model", "llama", "only 'gpt2'"),
        ("v3", "tokenizer.ggml.pre", "tekken", "pre is 'tekken', not one of deepseek-llm"),
        ("v3", "tokenizer.ggml.token_type", [1], "263 tokens, 1 token types"),
        ("v3", "tokenizer.ggml.tokens", ["a"] * 263, "has 'a' twice"),
        ("v3", "tokenizer.ggml.tokens", [b"\xff"] * 263, "which is not UTF-8"),
        ("v3", "tokenizer.ggml.merges", ["b a"], "'b a', which joins no two tokens"),
        ("v3", "tokenizer.ggml.eot_token_id", 263, "eot_token_id is 263"),
        ("glm", "glm-dsa.attention.indexer.types", [True], "types must cover every layer"),
        ("v4", "deepseek4.swiglu_clamp_shexp", 7.0, "one value for all layers"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_metadata_that_cannot_be_served_is_refused_by_its_key(editable, tmp_path, variant, key, value, message):
    model = editable(variant)
    model.metadata[key] = value
    if value is None:
        del model.metadata[key]
    assert re.search(message, refusal(model.write(tmp_path / "tiny.gguf")))


@pytest.mark.parametrize(
    ("name", "stored", "message"),
    [
        ("output.weight", Stored(np.zeros((263, 66), np.uint8), Type.IQ2_XXS), r"IQ2_XXS \(such as output.weight\)"),
        ("output_norm.weight", Stored(np.zeros(272, np.uint8), Type.Q8_0), "is stored as Q8_0"),
        ("output_norm.weight", None, "lacks the tensor model.norm.weight"),
        ("blk.0.attn_gate.weight", Stored(np.zeros(1, np.float32), Type.F32), "attn_gate.weight, which is no part"),
        ("output.scale", Stored(np.zeros(2, np.float32), Type.F32), "not one float32 for each matrix"),
        ("blk.1.ffn_gate_up_exps.weight", Stored(np.zeros((8, 2, 1), np.float32), Type.F32), "repeats another"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_cannot_be_served_is_refused_by_its_name(editable, tmp_path, name, stored, message):
    model = editable()
    model.tensors[name] = stored
    if stored is None:
        del model.tensors[name]
    assert re.search(message, refusal(model.write(tmp_path / "tiny.gguf")))


@cache
def examples():
    """Returns small models of three families, each with its file's bytes and its header's length."""
    sizes = {"num_hidden_layers": 2, "n_routed_experts": 4, "hidden_size": 32, "index_n_heads": 2}
    found = []
    for variant, changes in ("glm", sizes), ("kimi", sizes | {"index_n_heads": None}), ("v4", sizes):
        with tempfile.TemporaryDirectory() as folder:
            model = tiny_gguf.convert(Path(folder, "source"), variant, **changes)
            content = Path(model.write(Path(folder, "tiny.gguf"))).read_bytes()
        header_bytes = min(info.offset for info in read_header(iter([content])).tensors.values())
        found.append((model, content, header_bytes))
    return found


def assert_opened_or_refused(path):
    """Whatever opens must be readable too."""
    with suppress(InputError):
        checkpoint = open_whole(path)
        read = checkpoint.source.open()
        for name in list(checkpoint.config.tensors)[::7]:
            assert len(read(name, ())) == checkpoint.config.tensors[name].shape[0]


@SEEDED
@given(st.integers(0, 2), st.lists(st.tuples(st.integers(0, 1 << 16), st.binary(min_size=1, max_size=8)), max_size=3))
def test_a_damaged_header_is_opened_or_refused(number, overwrites):
    _, content, header_bytes = examples()[number]
    damaged = bytearray(content)
    for place, replacement in overwrites:
        place = place * 7919 % header_bytes  # hypothesis likes small numbers, which would all be in the first key
        damaged[place : place + len(replacement)] = replacement
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "damaged.gguf").write_bytes(damaged)
        assert_opened_or_refused(Path(folder, "damaged.gguf"))


_SCALARS = (st.integers(0, 2**32 - 1), st.integers(0, 9), st.floats(width=32), st.booleans(), st.text(min_size=1))
_LISTS = [st.lists(each, min_size=1) for each in (st.integers(-(2**31), 2**31 - 1), *_SCALARS[1:])]


@SEEDED
@given(st.integers(0, 2), st.lists(st.tuples(st.integers(0, 99), st.one_of(st.none(), *_SCALARS, *_LISTS)), max_size=2))
def test_any_value_of_any_key_is_opened_or_refused(number, changes):
    model, _, _ = examples()[number]
    architecture, *keys = model.metadata
    changed = model.metadata | {keys[place % len(keys)]: value for place, value in changes}
    assert changed[architecture] == model.metadata[architecture]
    with tempfile.TemporaryDirectory() as folder:
        metadata = {key: value for key, value in changed.items() if value is not None}
        assert_opened_or_refused(Model(metadata, model.tensors).write(Path(folder, "changed.gguf")))
