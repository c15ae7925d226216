"""Drives llama.cpp: the converter in its source, and the library through the package `llama-cpp-python`."""

import ctypes
import logging
import runpy
import sys
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from unittest import mock

import torch


class LlamaCpp:
    """Make this before anything imports `gguf`, since the converter needs the checkout's own copy of it."""

    def __init__(self, checkout: Path, log: Path):
        self.checkout = checkout
        self._log = log.open("a", buffering=1)
        sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]

    def convert(self, source, target, *flags, pre=None):
        """The converter knows a split rule only by a published tokenizer's ids. For any other, `pre` names it."""
        arguments = ["convert", str(source), f"--outfile={target}", "--outtype=bf16", *flags]
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(sys, "argv", arguments))
            stack.enter_context(redirect_stderr(self._log))
            # The converter keeps some of its options in its classes, so each run imports them afresh.
            for name in [name for name in sys.modules if name.partition(".")[0] == "conversion"]:
                del sys.modules[name]
            # V3.2's converter asserts this setting, which transformers 5 never reads from a file.
            stack.enter_context(mock.patch("transformers.PreTrainedTokenizerFast.add_bos_token", True))
            if pre:
                stack.enter_context(mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=pre))
            runpy.run_path(str(self.checkout / "convert_hf_to_gguf.py"), run_name="__main__")

    def quantize(self, source, target, recipe):
        import llama_cpp
        from gguf import LlamaFileType

        params = llama_cpp.llama_model_quantize_default_params()
        params.nthread = 1
        params.ftype = LlamaFileType[f"MOSTLY_{recipe}"]
        params.allow_requantize = True  # the converter has already quantized some of V4's tensors
        with redirect_stderr(self._log):
            status = llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params))
        assert status == 0, f"llama.cpp could not quantize {source}; see {self._log.name}"

    def load(self, path, rope, **options):
        """llama.cpp does not read these families' YaRN betas from a file, so it gets those of the config's `rope`."""
        betas = {f"yarn_{key}": rope[key] for key in ("beta_fast", "beta_slow") if key in rope}
        with redirect_stderr(self._log):
            return Model(path, **betas, **options)


class Model:
    """Has llama.cpp's default arithmetic, but no flash attention, which sums in float16 on a CPU."""

    def __init__(self, path, **options):
        from llama_cpp import Llama

        self._llama = Llama(str(path), logits_all=True, flash_attn=False, n_threads=1, n_threads_batch=1, **options)
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # only its loading goes to the log

    def encode(self, text):
        return self._llama.tokenize(text.encode(), add_bos=False, special=True)

    def token_logprobs(self, tokens):
        """Of each token but the first."""
        self._llama.reset()
        self._llama.eval(tokens[:-1])
        logits = torch.from_numpy(self._llama.scores[: len(tokens) - 1])
        return logits.log_softmax(-1).gather(1, torch.tensor(tokens)[1:, None])[:, 0].tolist()
