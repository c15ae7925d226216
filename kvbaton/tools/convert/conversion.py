"""Rewrites a Llama-architecture model as a `deepseek_v32` or `deepseek_v3` that stock transformers loads."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from kvbaton.engine.checkpoint.checkpoint import read_text_files, write_text_files
from kvbaton.engine.checkpoint.weight_files import read_json
from kvbaton.refusals import InputError
from kvbaton.tools.convert import mla
from kvbaton.tools.convert.compress import Survey, compressed, ladder, survey
from kvbaton.tools.convert.fitted import Fitted
from kvbaton.tools.convert.llama import Llama, Tensors
from kvbaton.tools.convert.quality import compare
from kvbaton.tools.convert.saving import save_tensors
from kvbaton.tools.sample_text import sample_text

FORMAT = 1
_PASSAGES = 4
_REWRITTEN = tuple(f"self_attn.{p}_proj.weight" for p in "qkv")


def converted_settings(folder: Path) -> dict[str, Any] | None:
    """What `convert` recorded in a checkpoint, or None if it did not write it."""
    return read_json(folder / "config.json").get("kvbaton") if (folder / "config.json").exists() else None


@contextmanager
def _replacing(output: Path) -> Iterator[Path]:
    """A folder that becomes `output` once it is whole. An interrupted run's leavings are cleared by the next."""
    partial, old = (output.with_name(f".{output.name}.{suffix}") for suffix in ("partial", "old"))
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output.with_name(f".{output.name}.lock")):
        for leaving in (partial, old):
            shutil.rmtree(leaving, ignore_errors=True)
        partial.mkdir()
        yield partial
        if output.exists():
            output.rename(old)
        partial.rename(output)
        for path in old.iterdir() if old.exists() else ():  # keep whatever else the user had put there
            if not (output / path.name).exists():
                path.rename(output / path.name)
        shutil.rmtree(old, ignore_errors=True)


def _config(llama: Llama, f: mla.Factors, speeds: Tensor, fitted: Fitted, index_topk: int | None) -> dict[str, Any]:
    source, pairs = llama.config, len(speeds)
    theta = float(source.rope_parameters["rope_theta"])
    # longrope has one factor per pair, so it can express any list of frequencies.
    factors = [float(f"{1 / (speed * theta ** (i / pairs)):.9g}") for i, speed in enumerate(speeds.tolist())]
    kept = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act rms_norm_eps"
    kept += " max_position_embeddings tie_word_embeddings bos_token_id eos_token_id pad_token_id"
    config = {key: getattr(source, key) for key in kept.split()} | {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "dtype": "bfloat16" if llama.embedding.dtype == torch.bfloat16 else "float32",
        "num_key_value_heads": source.num_attention_heads,
        "attention_bias": True,
        "q_lora_rank": source.hidden_size + 1,
        "kv_lora_rank": len(f.latent) + 1,
        "qk_nope_head_dim": f.q_nope.shape[1],
        "qk_rope_head_dim": 2 * pairs,
        "v_head_dim": source.head_dim,
        "first_k_dense_replace": source.num_hidden_layers + 1,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": theta,
            "short_factor": factors,
            "long_factor": factors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": source.max_position_embeddings,
        },
        "num_nextn_predict_layers": int(bool(fitted.mtp)),
    }
    if index_topk:
        config |= {
            "model_type": "deepseek_v32",
            "architectures": ["DeepseekV32ForCausalLM"],
            "index_n_heads": source.num_attention_heads + 1,
            "index_head_dim": 2 * pairs + len(f.index_key) + 1,
            "index_topk": index_topk,
        }
    if fitted.mtp:
        attention = "indexed_attention" if index_topk else "full_attention"
        config |= {"num_mtp_layers": 1, "mtp_layer_types": [attention], "mtp_mlp_layer_types": ["dense"]}
        config["draft_vocab_size"] = fitted.draft_vocab_size
    return config


def _calibrate(llama: Llama, layers: list[Tensors], fitted: Fitted, passages: Tensor, surveyed: bool) -> list[Survey]:
    """Fills in the regressions, if they are missing."""
    regressions, surveys = [], []
    steps = zip(layers, llama.attention_inputs(passages, fitted.mtp), strict=True)
    for layer, x in tqdm(steps, "Calibrating", len(layers), unit="layer"):
        regressions += [llama.regress(layer, x)] if fitted.regressions is None else []
        surveys += [survey(llama, layer, x)] if surveyed else []
    fitted.regressions = torch.stack(regressions) if regressions else fitted.regressions
    return surveys


def _check(llama: Llama, fitted: Fitted, widths: tuple[int, int] | None) -> None:
    c = llama.config
    shape = (c.num_hidden_layers + bool(fitted.mtp), c.num_attention_heads + 1, c.hidden_size)
    other_width = fitted.mtp and len(fitted.mtp["enorm.weight"]) != c.hidden_size
    if other_width or (fitted.regressions is not None and fitted.regressions.shape != shape):
        raise InputError(f"the fitted tensors were not made for {llama.source}")
    keys = c.num_key_value_heads * c.head_dim
    most = min(keys, c.hidden_size)
    if widths and (widths[0] % 2 or widths[0] >= keys or not 2 <= widths[1] <= most):
        raise InputError(f"--compress takes an even RoPE width below {keys}, and a latent width from 2 to {most}")


def convert(
    source: str,
    output: Path,
    index_topk: int | None = 256,
    fitted: Fitted | None = None,
    text: str | None = None,
    widths: tuple[int, int] | None = None,
) -> None:
    """Lossless, unless the `widths` of the RoPE key and the latent are given. No `index_topk` means no indexer."""
    output = output.resolve()
    if output.exists() and any(output.iterdir()) and not converted_settings(output):
        raise InputError(f"{output} is not empty, and is not an earlier conversion")
    llama, fitted = Llama(source), fitted or Fitted()
    layers = llama.layers + [fitted.mtp] * bool(fitted.mtp)
    _check(llama, fitted, widths)
    if widths or (index_topk and fitted.regressions is None):
        passages = llama.passages(text or sample_text(), _PASSAGES * (2 if widths else 1))
        if widths and len(passages) < 2:
            raise InputError("compression needs at least two passages of text: one to calibrate on, one to test")
        surveys = _calibrate(llama, layers, fitted, passages[::2] if widths else passages, bool(widths))
    frequencies = llama.rotary.inv_freq
    speeds = frequencies.repeat(llama.config.num_key_value_heads)
    if widths:
        rotated = ladder(surveys, widths[0] // 2)
        speeds = frequencies.repeat_interleave(rotated.sum(1))
    dtype = torch.bfloat16 if llama.embedding.dtype == torch.bfloat16 else torch.float32
    tensors = {name: tensor for name, tensor in llama.tensors.items() if not name.startswith("model.layers.")}
    for index, layer in enumerate(tqdm(layers, "Converting", unit="layer")):
        factors = (
            compressed(llama, layer, surveys[index], rotated, widths[1] - 1) if widths else mla.lossless(llama, layer)
        )
        kept = {name: tensor for name, tensor in layer.items() if name not in _REWRITTEN and "rotary_emb" not in name}
        regression = fitted.regressions[index] if index_topk and fitted.regressions is not None else None
        rewritten = kept | mla.attention_tensors(factors, regression, dtype)
        tensors |= {f"model.layers.{index}.{name}": tensor.contiguous() for name, tensor in rewritten.items()}
    origin = str(llama.folder.resolve()) if Path(source).expanduser().is_dir() else llama.source
    config = _config(llama, factors, speeds, fitted, index_topk) | {
        "kvbaton": {"format": FORMAT, "source": origin, "widths": widths}
    }
    with _replacing(output) as folder:
        save_tensors(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        write_text_files(folder, read_text_files(llama.folder))
    if widths:
        print(compare(llama, output, passages[1::2]))
