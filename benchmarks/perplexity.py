"""What conversion, compression and narrower arithmetic cost the default model, on text that calibrated none of them."""

import ast
import math
import shutil
import sysconfig
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d
from transformers import AutoModelForCausalLM

from benchmarks.default_model import BFLOAT16, COLOCATED, INT8
from benchmarks.quantized import INTEGERS
from benchmarks.servers import Peers, serve, show
from kvbaton.engine.checkpoint.formats import SCALE_SUFFIX
from kvbaton.kernels.operands import FP8_BLOCK
from kvbaton.kernels.quantization import FP8
from kvbaton.tools.convert import default_model
from kvbaton.tools.convert.conversion import convert
from kvbaton.tools.convert.llama import Llama

_NUM_PASSAGES = 8
_MODULES = ("argparse", "configparser", "difflib", "ipaddress", "smtplib", "statistics", "tarfile", "threading")
_COMPRESSED_WIDTHS = (96, 160)
_NEVER_FP8 = ("weights_proj", "eh_proj", "embed_tokens", "head")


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


def _write_in_fp8(source: Path, folder: Path) -> None:
    """Stores the matrices that DeepSeek-V3.2 has in FP8 as it does, with a scale for each square block."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and name.startswith("model.layers.") and name.split(".")[-2] not in _NEVER_FP8:
            outputs, inputs = weight.shape
            scales = max_pool2d(weight.float().abs()[None], FP8_BLOCK, ceil_mode=True)[0] / torch.finfo(FP8).max
            scales = scales.clamp_min(torch.finfo(torch.float32).tiny)
            each_scale = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[:outputs, :inputs]
            tensors[name], tensors[name + SCALE_SUFFIX] = (weight / each_scale).to(FP8), scales
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def integer_products(peers: Peers) -> None:
    """Each change is from the same weights with float products."""
    passages = Llama(default_model.SOURCE).passages(held_out_text(), _NUM_PASSAGES)

    def compare(weights: str, flag: str, variants: dict[str, list[str]]) -> None:
        in_floats = _when_served(passages, flag)
        show(f"Perplexity: {weights}, float products", f"{in_floats:.3f}")
        for name, flags in variants.items():
            value = _when_served(passages, flag, *flags)
            show(f"Perplexity: {weights}, {name}", f"{value:.3f} ({value / in_floats - 1:+.2%})")

    in_integers = {"integer products": [INTEGERS]}
    compare("int8 weights", INT8, in_integers | {"those but for attention": [INTEGERS, "--kv-cache-dtype=bfloat16"]})
    with tempfile.TemporaryDirectory() as folder:
        fp8 = Path(folder, "fp8")
        _write_in_fp8(default_model.folder(), fp8)
        compare("FP8 weights", f"--model-path={fp8}", in_integers)
