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
from kvbaton.tools.convert import compress, mla
from kvbaton.tools.convert.fitted import Fitted
from kvbaton.tools.convert.llama import Llama, Tensors
from kvbaton.tools.convert.quality import compare
from kvbaton.tools.convert.saving import save_tensors
from kvbaton.tools.sample_text import sample_text

FORMAT = 1
_NUM_PASSAGES = 4  # to calibrate on. Compression is tested on as many others
_REPLACED_TENSORS = ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight")
_KEPT_CONFIG_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_act",
    "rms_norm_eps",
    "max_position_embeddings",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


def convert(
    source: str,
    output: Path,
    index_topk: int | None = 256,
    fitted: Fitted | None = None,
    text: str | None = None,
    widths: tuple[int, int] | None = None,
) -> None:
    """Converts without loss, unless `widths` gives the widths of a compressed RoPE key and latent.

    Without `index_topk` there is no indexer. `text` is the calibration text.
    """
    output = output.resolve()
    if output.exists() and any(output.iterdir()) and not converted_settings(output):
        raise InputError(f"{output} is not empty, and is not an earlier conversion")
    llama = Llama(source)
    fitted = fitted or Fitted()
    _check_fitted(llama, fitted)
    layers = [*llama.layers, fitted.mtp] if fitted.mtp else llama.layers

    test_passages = None
    if widths:
        _check_widths(llama, *widths)
        passages = llama.passages(text or sample_text(), 2 * _NUM_PASSAGES)
        if len(passages) < 2:
            raise InputError("compression needs at least two passages of text: one to calibrate on, one to test")
        test_passages = passages[1::2]
        statistics = _calibrate(llama, layers, fitted, passages[::2], for_compression=True)
        frequencies, all_factors = _compress(llama, layers, statistics, *widths)
    else:
        if index_topk and fitted.regressions is None:
            passages = llama.passages(text or sample_text(), _NUM_PASSAGES)
            _calibrate(llama, layers, fitted, passages, for_compression=False)
        frequencies = llama.rotary.inv_freq.repeat(llama.config.num_key_value_heads)
        all_factors = (mla.lossless(llama, layer) for layer in layers)

    tensors = {name: tensor for name, tensor in llama.tensors.items() if not name.startswith("model.layers.")}
    regressions = fitted.regressions if index_topk else None
    for number, factors in enumerate(tqdm(all_factors, "Converting", len(layers), unit="layer")):
        regression = None if regressions is None else regressions[number]
        for name, tensor in _layer_tensors(llama, layers[number], factors, regression).items():
            tensors[f"model.layers.{number}.{name}"] = tensor.contiguous()

    config = _config(llama, factors, frequencies, fitted, index_topk)  # every layer's factors have the same shapes
    origin = str(llama.folder.resolve()) if Path(source).expanduser().is_dir() else llama.source
    config["kvbaton"] = {"format": FORMAT, "source": origin, "widths": widths}
    with _replacing(output) as folder:
        save_tensors(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        write_text_files(folder, read_text_files(llama.folder))
    if test_passages is not None:
        print(compare(llama, output, test_passages))


def converted_settings(folder: Path) -> dict[str, Any] | None:
    """Returns what `convert` recorded in a checkpoint, or None if `convert` did not write that checkpoint."""
    config = folder / "config.json"
    return read_json(config).get("kvbaton") if config.exists() else None


def _check_fitted(llama: Llama, fitted: Fitted) -> None:
    config = llama.config
    num_layers = config.num_hidden_layers + bool(fitted.mtp)
    regressions_shape = (num_layers, config.num_attention_heads + 1, config.hidden_size)
    mtp_fits = not fitted.mtp or len(fitted.mtp["enorm.weight"]) == config.hidden_size
    regressions_fit = fitted.regressions is None or fitted.regressions.shape == regressions_shape
    if not (mtp_fits and regressions_fit):
        raise InputError(f"the fitted tensors were not made for {llama.source}")


def _check_widths(llama: Llama, rope_width: int, latent_width: int) -> None:
    key_width = llama.config.num_key_value_heads * llama.config.head_dim
    widest_latent = min(key_width, llama.config.hidden_size)
    if rope_width % 2 or rope_width >= key_width or not 2 <= latent_width <= widest_latent:
        raise InputError(
            f"--compress takes an even RoPE width below {key_width}, and a latent width from 2 to {widest_latent}"
        )


def _calibrate(
    llama: Llama, layers: list[Tensors], fitted: Fitted, passages: Tensor, for_compression: bool
) -> list[compress.LayerStatistics]:
    """Runs the model on the passages, and fills in `fitted.regressions` if they are missing.

    For compression, it also returns each layer's statistics.
    """
    regressions = []
    statistics = []
    layers_and_inputs = zip(layers, llama.attention_inputs(passages, fitted.mtp), strict=True)
    for layer, x in tqdm(layers_and_inputs, "Calibrating", len(layers), unit="layer"):
        if fitted.regressions is None:
            regressions.append(llama.regress_log_sum_exp(layer, x))
        if for_compression:
            statistics.append(compress.measure(llama, layer, x))
    if fitted.regressions is None:
        fitted.regressions = torch.stack(regressions)
    return statistics


def _compress(
    llama: Llama, layers: list[Tensors], statistics: list[compress.LayerStatistics], rope_width: int, latent_width: int
) -> tuple[Tensor, Iterator[mla.Factors]]:
    """Returns the frequency of each pair of the RoPE key, and an iterator that compresses one layer at a time."""
    rotated = compress.choose_rotated(statistics, num_pairs=rope_width // 2)
    frequencies = llama.rotary.inv_freq.repeat_interleave(rotated.sum(1))
    rank = latent_width - 1  # the latent's last channel is the constant one
    all_factors = (
        compress.compressed(llama, layer, layer_statistics, rotated, rank)
        for layer, layer_statistics in zip(layers, statistics, strict=True)
    )
    return frequencies, all_factors


def _layer_tensors(llama: Llama, layer: Tensors, factors: mla.Factors, regression: Tensor | None) -> Tensors:
    kept = {name: layer[name] for name in layer if name not in _REPLACED_TENSORS and "rotary_emb" not in name}
    return kept | mla.attention_tensors(factors, regression, getattr(torch, llama.converted_dtype))


def _config(
    llama: Llama, factors: mla.Factors, frequencies: Tensor, fitted: Fitted, index_topk: int | None
) -> dict[str, Any]:
    source = llama.config
    rope_width = 2 * len(frequencies)
    config = {key: getattr(source, key) for key in _KEPT_CONFIG_KEYS} | {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "dtype": llama.converted_dtype,
        "num_key_value_heads": source.num_attention_heads,
        "attention_bias": True,
        "q_lora_rank": source.hidden_size + 1,
        "kv_lora_rank": len(factors.latent) + 1,
        "qk_nope_head_dim": factors.q_nope.shape[1],
        "qk_rope_head_dim": rope_width,
        "v_head_dim": source.head_dim,
        "first_k_dense_replace": source.num_hidden_layers + 1,
        "rope_parameters": _rope_parameters(llama, frequencies),
        "num_nextn_predict_layers": int(bool(fitted.mtp)),
    }
    if index_topk:
        config |= {
            "model_type": "deepseek_v32",
            "architectures": ["DeepseekV32ForCausalLM"],
            "index_n_heads": source.num_attention_heads + 1,
            "index_head_dim": rope_width + len(factors.index_key) + 1,
            "index_topk": index_topk,
        }
    if fitted.mtp:
        config |= {
            "num_mtp_layers": 1,
            "mtp_layer_types": ["indexed_attention" if index_topk else "full_attention"],
            "mtp_mlp_layer_types": ["dense"],
            "draft_vocab_size": fitted.draft_vocab_size,
        }
    return config


def _rope_parameters(llama: Llama, frequencies: Tensor) -> dict[str, Any]:
    """Spells the frequencies as longrope, which has one factor for each pair and so can express any list of them."""
    theta = float(llama.config.rope_parameters["rope_theta"])
    factors = []
    for pair, frequency in enumerate(frequencies.tolist()):
        factor = 1 / (frequency * theta ** (pair / len(frequencies)))
        factors.append(float(f"{factor:.9g}"))
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": llama.config.max_position_embeddings,
    }


@contextmanager
def _replacing(output: Path) -> Iterator[Path]:
    """Yields a folder that becomes `output` once it is whole. It first clears what an interrupted run has left."""
    partial = output.with_name(f".{output.name}.partial")
    old = output.with_name(f".{output.name}.old")
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output.with_name(f".{output.name}.lock")):
        shutil.rmtree(partial, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)
        partial.mkdir()
        yield partial
        if output.exists():
            output.rename(old)
        partial.rename(output)
        if old.exists():
            for path in old.iterdir():  # keep whatever else the user had put there
                if not (output / path.name).exists():
                    path.rename(output / path.name)
            shutil.rmtree(old, ignore_errors=True)
