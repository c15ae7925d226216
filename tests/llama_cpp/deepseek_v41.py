"""Compares DeepSeek-V4.1 with llama.cpp in float32, since transformers has no such model.

    python -m tests.llama_cpp.deepseek_v41 CHECKOUT

It needs what `check.py` needs. A small random checkpoint in the published formats goes through llama.cpp's own
converter. Our logprobs, from the checkpoint and from the GGUF file, must then have a median error under 0.01.
llama.cpp rounds the rows of its MXFP4 experts to int8 in any case, so the error is never nil.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.tools.sample_text import sample_text
from tests.llama_cpp import sources
from tests.llama_cpp.peer import LlamaCpp, Model
from tests.support import tiny, tiny_dspark, tiny_v41

MOST_ERROR = 0.01
TEXT_TOKENS = 400
NUM_TEXTS = 3
PRE = "joyai-llm"
# The attention has the published widths. A text is far longer than the selections and the candidates.
SETTINGS = tiny_v41.HUB | {
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 256,
    "o_lora_rank": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 16,
    "sliding_window": 128,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 8,
    "engram_head_dim": 256,
    "quantization_config": tiny_v41.QUANTIZED["quantization_config"],
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "scoring_func": "sqrtsoftplus",
    "num_key_value_heads": 1,
}
# With any one of these, we must be further from llama.cpp than is allowed. Otherwise it would not judge that part.
MISTAKES = {
    "no candidates": {"candidate_source_layer_id": -1},
    "a selection that is too large": {"index_topk": 24},
    "no second indexer": {"index_source_layer_ids": [1, 3]},
    "no Engram in the second layer": {"engram_layer_ids": [1], "engram_num_embeddings": [660]},
}


def write_source(folder, tokenizer, **changes):
    """The classes of tokens are counted by the converter, and we refuse a count that is not ours."""
    from conversion.deepseek41 import engram_compressed_token_map

    folder.mkdir()
    bos, eos, *_ = sources.control_tokens(PRE)
    tokenizer.save(str(folder / "tokenizer.json"))
    text_settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(text_settings))
    classes, num_classes = engram_compressed_token_map(folder)
    raw = (
        SETTINGS
        | changes
        | {
            "vocab_size": len(classes),
            "engram_compressed_vocab_size": num_classes,
            "eos_token_id": tokenizer.token_to_id(eos),
        }
    )
    tensors = {name: tiny_v41.random_tensor(name, spec) for name, spec in parse_config(raw).tensors.items()}
    save_file(tiny_v41.quantized(tiny_dspark.teach(tensors), raw)[0], folder / "model.safetensors", {"format": "pt"})
    write_config(folder, raw)
    return raw


def write_config(folder, raw):
    outer = {key: raw[key] for key in ("model_type", "quantization_config", "eos_token_id")}
    text_config = {key: value for key, value in raw.items() if key not in outer} | {"model_type": "deepseek_v41_text"}
    wrapped = outer | {"architectures": ["DeepseekV41ForCausalLM"], "text_config": text_config}
    (folder / "config.json").write_text(json.dumps(wrapped))


def our_logprobs(texts, path):
    options = {"dtype": "float32", "cpu_products": "float32", "speculative_algorithm": "none"}
    engine = tiny.engine(str(path), page_size=128, **options)
    answers = engine.generate([(text, SequenceParams(max_tokens=0, prompt_logprobs=0)) for text in texts])
    return np.array([[logprob.value for logprob in answer.logprobs] for answer in answers])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    log = Path(tempfile.mkstemp(prefix="llama-cpp-", suffix=".log")[1])
    print(f"llama.cpp's output goes to {log}")
    peer = LlamaCpp(parser.parse_args().checkout, log)
    tokenizer = sources.stand_in_tokenizer(PRE)
    ids = tokenizer.encode(sample_text()[:40_000], add_special_tokens=False).ids
    texts = [ids[number * TEXT_TOKENS :][:TEXT_TOKENS] for number in range(NUM_TEXTS)]
    ours = partial(our_logprobs, texts)
    with tempfile.TemporaryDirectory() as folder:
        source, converted = Path(folder, "source"), Path(folder, "f32.gguf")
        raw = write_source(source, tokenizer)
        peer.convert(source, converted, "--outtype=f32", pre=PRE)
        with log.open("a") as stream, redirect_stderr(stream):
            their_model = Model(converted, type_k=0, type_v=0)  # a cache in float32
        theirs = np.array([their_model.token_logprobs(text) for text in texts])

        def is_near(title, path):
            errors = abs(ours(path) - theirs)
            print(f"{title:40} median error {np.median(errors):.5f}, mean {errors.mean():.5f}", flush=True)
            return np.median(errors) < MOST_ERROR

        results = [is_near("the checkpoint", source), is_near("the GGUF file", converted)]
        for title, changes in MISTAKES.items():
            write_config(source, raw | changes)
            results.append(not is_near(f"with {title}", source))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
