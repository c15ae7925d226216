"""What conversion, compression and narrower arithmetic cost the default model, on text that calibrated none of them."""

import ast
import math
import sysconfig
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.default_model import BFLOAT16, COLOCATED, INT8
from benchmarks.servers import Peers, serve, show
from kvbaton.tools.convert import default_model
from kvbaton.tools.convert.conversion import convert
from kvbaton.tools.convert.llama import Llama

_NUM_PASSAGES = 8
_MODULES = ("argparse", "configparser", "difflib", "ipaddress", "smtplib", "statistics", "tarfile", "threading")
_COMPRESSED_WIDTHS = (96, 160)


def held_out_text() -> str:
    """Joins some docstrings of Python's standard library. Calibration reads the language reference instead."""
    docstrings = []
    for module in _MODULES:
        tree = ast.parse(Path(sysconfig.get_path("stdlib"), f"{module}.py").read_bytes())
        documented = (node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
        docstrings += filter(None, map(ast.get_docstring, documented))
    paragraphs = (" ".join(paragraph.split()) for docstring in docstrings for paragraph in docstring.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


@torch.no_grad()
def _in_transformers(passages: torch.Tensor) -> float:
    source = AutoModelForCausalLM.from_pretrained(default_model.SOURCE, dtype=torch.float32)
    losses = [source(tokens[None], labels=tokens[None]).loss for tokens in passages]
    return torch.stack(losses).mean().exp().item()


def _when_served(passages: torch.Tensor, *flags: str) -> float:
    with serve(COLOCATED, *flags) as server:
        body = {"prompt": passages.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0}
        reply = server.client.call("/v1/completions", body)
    values = [value for choice in reply["choices"] for value in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-sum(values) / len(values))


def perplexities(peers: Peers) -> None:
    passages = Llama(default_model.SOURCE).passages(held_out_text(), _NUM_PASSAGES)
    source = _in_transformers(passages)
    show(f"Perplexity on {passages.numel()} tokens: the source in transformers", f"{source:.3f}")
    with tempfile.TemporaryDirectory() as folder:
        dense = Path(folder, "dense")
        compressed = Path(folder, "compressed")
        convert(default_model.SOURCE, dense, index_topk=None)
        convert(default_model.SOURCE, compressed, widths=_COMPRESSED_WIDTHS)
        variants = {
            "lossless, without an indexer": [f"--model-path={dense}"],
            "the default model": [],
            BFLOAT16: [BFLOAT16],
            INT8: [INT8],
            "--compress 96+160": [f"--model-path={compressed}"],
        }
        for name, flags in variants.items():
            value = _when_served(passages, *flags)
            show(f"Perplexity: {name}", f"{value:.3f} ({value / source - 1:+.2%})")
