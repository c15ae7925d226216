"""Drives llama.cpp: the converter in a checkout of its source, and the quantizer and the server on the PATH."""

import runpy
import subprocess
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from unittest import mock

import httpx

from tests.support.deploy import Api, free_port, until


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
            if pre:
                stack.enter_context(mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=pre))
            runpy.run_path(str(self.checkout / "convert_hf_to_gguf.py"), run_name="__main__")

    def quantize(self, source, target, recipe):
        done = subprocess.run(["llama-quantize", source, target, recipe, "1"], stdout=self._log, stderr=self._log)
        assert done.returncode == 0, f"llama.cpp could not quantize {source}; see {self._log.name}"

    @contextmanager
    def serve(self, model):
        """Yields a client of llama-server, which has its default settings but for the context and the threads."""
        port = free_port()
        flags = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "1024", "--parallel", "1", "--threads", "1"]
        command = ["llama-server", "--model", model, *flags]
        api = Api(f"http://127.0.0.1:{port}")
        with subprocess.Popen(command, stdout=self._log, stderr=self._log) as process:
            try:
                until(lambda: process.poll() is not None or api.healthy())
                assert process.poll() is None, f"llama-server refused {model}; see {self._log.name}"
                yield Server(api.http)
            finally:
                process.kill()


class Server:
    def __init__(self, http: httpx.Client):
        self._http = http

    def tokenize(self, text):
        return self._http.post("/tokenize", json={"content": text}).raise_for_status().json()["tokens"]

    def sample(self, prompt, num_tokens, seed, allowed):
        """Returns tokens that it samples from among `allowed`, and their logprobs before any bias."""
        request = {
            "prompt": prompt,
            "n_predict": num_tokens,
            "n_probs": 1,
            "seed": seed,
            "samplers": ["temperature"],
            "temperature": 1,
            "logit_bias": [[token, 100] for token in allowed],
            "cache_prompt": False,
        }
        reply = self._http.post("/completion", json=request).raise_for_status().json()
        sampled = reply["completion_probabilities"]
        assert len(sampled) == num_tokens
        return [token["id"] for token in sampled], [token["logprob"] for token in sampled]
