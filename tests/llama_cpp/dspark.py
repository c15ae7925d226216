"""Compares the logits of DSpark's drafts with llama.cpp's, in float32.

    python -m tests.llama_cpp.dspark CHECKOUT

It needs what `check.py` needs. A small random checkpoint goes through llama.cpp's own converter twice, for the model
and with `--dspark`. llama.cpp then drafts as its server does. Our drafts' logprobs, from the checkpoint and from the
GGUF files, must have a median error under 0.01, and with each planted mistake they must not.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import torch
from pytest import MonkeyPatch

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.tools.sample_text import sample_text
from tests.llama_cpp import deepseek_v41, sources
from tests.llama_cpp.peer import LlamaCpp
from tests.support import tiny, tiny_dspark

MOST_ERROR = 0.01
PRE = "joyai-llm"
BLOCK_SIZE = tiny_dspark.KEYS["dspark_block_size"]
KEYS = tiny_dspark.KEYS | {"dspark_markov_rank": 256}
MISTAKES = {
    "other taps": {"dspark_target_layer_ids": [1, 2, 3]},
    "a longer block": {"dspark_block_size": BLOCK_SIZE + 1},
    "another noise token": {"dspark_noise_token_id": 7},
}


class TheirDrafter:
    """Follows `common/speculative.cpp`, through the library's own interface."""

    def __init__(self, model_file, drafter_file):
        import llama_cpp

        self._api = llama_cpp
        self._model, self._target = self._open(model_file)
        drafter_model, self._drafter = self._open(drafter_file, other=self._target)
        llama_cpp.llama_set_causal_attn(self._drafter, False)
        num_taps = llama_cpp.llama_model_target_layer_ids_n(drafter_model)
        self._tapped = llama_cpp.llama_model_target_layer_ids(drafter_model)[:num_taps]
        for layer in self._tapped:
            llama_cpp.llama_set_embeddings_layer_inp(self._target, layer, True)
        vocabulary = llama_cpp.llama_model_get_vocab(drafter_model)
        self._noise_token = llama_cpp.llama_vocab_mask(vocabulary)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(vocabulary)

    def _open(self, file, other=None):
        api = self._api
        model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        params = api.llama_context_default_params()
        params.n_threads = params.n_threads_batch = 1
        params.type_k = params.type_v = api.GGML_TYPE_F32
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.ctx_other = other
        return model, api.llama_init_from_model(model, params)

    def _decode(self, context, inputs, first_position=0):
        """Takes token ids, or a matrix with a row of taps for each token."""
        inputs = np.asarray(inputs)
        has_tokens = inputs.ndim == 1
        batch = self._api.llama_batch_init(len(inputs), 0 if has_tokens else inputs.shape[1], 1)
        batch.n_tokens = len(inputs)
        np.ctypeslib.as_array(batch.token if has_tokens else batch.embd, inputs.shape)[:] = inputs
        for row in range(len(inputs)):
            batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0] = first_position + row, 1, 0
            batch.logits[row] = has_tokens
        assert self._api.llama_decode(context, batch) == 0
        self._api.llama_batch_free(batch)

    def logits(self, tokens):
        """Of each greedy draft after these tokens."""
        api = self._api
        for context in self._target, self._drafter:
            api.llama_memory_clear(api.llama_get_memory(context), True)
        *committed, pending = tokens
        self._decode(self._target, committed)
        shape = (len(committed), api.llama_model_n_embd(self._model))
        taps = [api.llama_get_embeddings_layer_inp(self._target, layer) for layer in self._tapped]
        self._decode(self._drafter, np.hstack([np.ctypeslib.as_array(tap, shape) for tap in taps]))
        self._decode(self._drafter, [pending] + [self._noise_token] * (BLOCK_SIZE - 1), len(committed))
        return torch.tensor(np.ctypeslib.as_array(api.llama_get_logits(self._drafter), (BLOCK_SIZE, self._vocab_size)))


def our_logits(path, prompts, their_logits):
    """The Markov head is given llama.cpp's drafts, so that one near tie does not spoil the rows after it."""
    options = {"dtype": "float32", "cpu_products": "float32", "speculative_num_steps": str(BLOCK_SIZE)}
    engine = tiny.engine(str(path), page_size=128, **options)
    results = []
    for prompt, theirs in zip(prompts, their_logits, strict=True):
        with MonkeyPatch.context() as patch:
            seen = tiny_dspark.watch_draft_logits(engine, patch, forced=[prompt[-1], *theirs.argmax(1)[:-1].tolist()])
            engine.generate([(prompt, SequenceParams(max_tokens=BLOCK_SIZE + 1))])
        results.append(torch.cat(seen[:BLOCK_SIZE]))
    return torch.stack(results)


def write_v4(folder, tokenizer, peer):
    """Returns the prompts' lengths. llama.cpp slides V4's window along a block, so they end before that matters."""
    template = peer.checkout / "models" / "templates" / f"{sources.FAMILIES['v4'].template}.jinja"
    sources.write_source(folder, "v4", tokenizer, template, compress_ratios=[0, 4, 128, 4, 0, 0, 0], **KEYS)
    return range(2, 124, 11)


def write_v41(folder, tokenizer, peer):
    deepseek_v41.write_source(folder, tokenizer, **tiny_dspark.V41 | {"dspark_markov_rank": 256})
    return [2, 13, 60, *range(123, 132), 300]


def edit_config(folder, original, changes):
    raw = json.loads(original)
    raw.get("text_config", raw).update(changes)
    (folder / "config.json").write_text(json.dumps(raw))


def check_family(name, write_source, peer, log, folder):
    tokenizer = sources.stand_in_tokenizer(PRE)
    source, model_file, drafter_file = folder / "source", folder / "f32.gguf", folder / "dspark-f32.gguf"
    lengths = write_source(source, tokenizer, peer)
    peer.convert(source, model_file, "--outtype=f32", pre=PRE)
    peer.convert(source, drafter_file, "--outtype=f32", "--dspark", f"--target-model-dir={source}", pre=PRE)
    ids = tokenizer.encode(sample_text()[:40_000], add_special_tokens=False).ids
    prompts = [ids[3 * length :][:length] for length in lengths]
    with log.open("a") as stream, redirect_stderr(stream):
        drafter = TheirDrafter(model_file, drafter_file)
        theirs = torch.stack([drafter.logits(prompt) for prompt in prompts])

    def is_near(title, path):
        errors = (our_logits(path, prompts, theirs).log_softmax(-1) - theirs.log_softmax(-1)).abs()
        worst_draft = errors.median(-1).values.max()
        print(f"{name:13} {title:25} median error {errors.median():.5f}, in the worst draft {worst_draft:.5f}")
        return errors.median() < MOST_ERROR

    results = [is_near("the checkpoint", source), is_near("the GGUF files", model_file)]
    original = (source / "config.json").read_text()
    for title, changes in MISTAKES.items():
        edit_config(source, original, changes)
        results.append(not is_near(f"with {title}", source))
    return all(results)


FAMILIES = {"deepseek_v4": write_v4, "deepseek_v41": write_v41}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    arguments = parser.parse_args()
    log = Path(tempfile.mkstemp(prefix="llama-cpp-", suffix=".log")[1])
    print(f"llama.cpp's output goes to {log}")
    peer = LlamaCpp(arguments.checkout, log)
    results = []
    for name in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check_family(name, FAMILIES[name], peer, log, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
