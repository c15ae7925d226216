"""Compares the families with recurrent layers with llama.cpp, on files that its own converter made.

    python -m tests.llama_cpp.hybrids CHECKOUT

It needs what `check.py` needs. For each family, these must hold:

- In float32, llama.cpp's logprobs are those of the family's judge, and so are ours, from the source and from the file.
- On a quantized file, our logprobs are on average no further from the judge's than llama.cpp's are, or hardly.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.tools.sample_text import sample_text
from tests.llama_cpp import sources
from tests.llama_cpp.peer import LlamaCpp
from tests.support import tiny, tiny_hybrid

SPLIT_RULES = {"kimi linear": "kimi-k2", "kimi k3": "kimi-k2", "glm 5.3 flash": "glm4"}
NUM_TEXTS = 4
TEXT_TOKENS = 150
TOLERANCE = 1e-4
QUANTIZED_MARGIN = 1.05  # most of a quantized file's error is in its weights, which both engines share
WIDTHS = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_hidden_layers": 5,
    "rms_norm_eps": 1e-6,  # llama.cpp has this in the latent's norms, and in the lengths of queries and keys
}
KDA = {"num_heads": 4, "head_dim": 128, "kda_layers": [1, 2, 3], "full_attn_layers": [4, 5]}
CHANGES = {
    "kimi linear": {"architectures": ["KimiLinearForCausalLM"]},
    "kimi k3": {"q_lora_rank": 256, "routed_expert_hidden_size": 256, "max_position_embeddings": 16384},
    "glm 5.3 flash": {
        "q_lora_rank": 256,
        "qk_rope_head_dim": 0,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 64,
        "layer_types": ["linear_attention"] * 3 + ["deepseek_sparse_attention"] * 2,
        "mlp_layer_types": ["dense"] + ["sparse"] * 4,
        # The converter has no defaults for these.
        **{"mla_use_nope": True, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6},
        **{"n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    },
}


def write_source(folder, variant, tokenizer, **more):
    bos, eos, *_ = sources.control_tokens(SPLIT_RULES[variant])
    own = tiny_hybrid.VARIANTS[variant].text_config
    ids = {"bos_token_id": tokenizer.token_to_id(bos), "eos_token_id": tokenizer.token_to_id(eos)}
    changes = WIDTHS | CHANGES[variant] | ids | {"linear_attn_config": own["linear_attn_config"] | KDA}
    path = tiny_hybrid.write_checkpoint(folder, variant, vocab_size=tokenizer.get_vocab_size(), **changes, **more)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


def our_logprobs(path, texts):
    engine = tiny.engine(str(path), page_size=64, chunked_prefill_size=100, speculative_algorithm="none")
    answers = engine.generate([(text, SequenceParams(max_tokens=0, prompt_logprobs=0)) for text in texts])
    return np.array([[logprob.value for logprob in answer.logprobs] for answer in answers])


def check_float32(peer, variant, source, texts, exact):
    file = Path(f"{source}.gguf")
    peer.convert(source, file, "--outtype=f32", pre=SPLIT_RULES[variant])
    their_model = peer.load(file, {}, type_k=0, type_v=0)  # its cache is float32 too
    errors = {
        "llama.cpp": abs(exact - [their_model.token_logprobs(text) for text in texts]).max(),
        "ours from the source": abs(exact - our_logprobs(source, texts)).max(),
        "ours from the file": abs(exact - our_logprobs(file, texts)).max(),
    }
    print(f"{variant:12} F32        largest error:", ", ".join(f"{name} {each:.1e}" for name, each in errors.items()))
    return max(errors.values()) < TOLERANCE


def check_quantized(peer, variant, file, texts, exact):
    their_model = peer.load(file, {})
    ours = abs(exact - our_logprobs(file, texts)).mean()
    theirs = abs(exact - [their_model.token_logprobs(text) for text in texts]).mean()
    print(f"{variant:12} {file.stem:10} mean error {ours:.4f}, llama.cpp's {theirs:.4f}", flush=True)
    return ours <= QUANTIZED_MARGIN * theirs


def check_family(peer, variant, tokenizer, folder):
    ids = tokenizer.encode(sample_text()[:40_000], add_special_tokens=False).ids
    texts = [ids[number * TEXT_TOKENS :][:TEXT_TOKENS] for number in range(NUM_TEXTS)]

    def judge(path):
        return np.array([tiny_hybrid.VARIANTS[variant].token_logprobs(path, text) for text in texts])

    source = write_source(folder / "source", variant, tokenizer)
    exact = judge(source)
    results = [check_float32(peer, variant, source, texts, exact)]
    peer.quantize(Path(f"{source}.gguf"), folder / "Q4_K_M.gguf", "Q4_K_M")
    results.append(check_quantized(peer, variant, folder / "Q4_K_M.gguf", texts, exact))
    if variant == "kimi k3":
        plain, packed = tiny_hybrid.write_mxfp4_twins(
            lambda name, **more: write_source(folder / name, variant, tokenizer, **more)
        )
        peer.convert(packed, folder / "MXFP4.gguf", "--outtype=f32", pre=SPLIT_RULES[variant])
        results.append(check_quantized(peer, variant, folder / "MXFP4.gguf", texts, judge(plain)))
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--families", nargs="+", default=list(CHANGES), choices=CHANGES)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    log = Path(tempfile.mkstemp(prefix="llama-cpp-", suffix=".log")[1])
    print(f"llama.cpp's output goes to {log}")
    peer = LlamaCpp(arguments.checkout, log)
    results = []
    for variant in arguments.families:
        tokenizer = sources.stand_in_tokenizer(SPLIT_RULES[variant])
        with tempfile.TemporaryDirectory() as folder:
            results.append(check_family(peer, variant, tokenizer, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
