"""A Llama-architecture model as the converter sees it, and what can be measured by running it on some text.

In shapes, `width` is the hidden size. RoPE rotates `head_dim / 2` pairs of channels, each at its own frequency, and a
pair is held as one complex number.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from kvbaton.engine.checkpoint.checkpoint import fetch_config
from kvbaton.engine.checkpoint.weight_files import fetch_weight_files, read_headers, take_from_others
from kvbaton.refusals import InputError
from kvbaton.tools.convert.default_source import pin_source

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
_PASSAGE_TOKENS = 1024  # of calibration text


def with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """Returns the tensors whose names have this prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight.float(), eps)


def ridge(x: Tensor, y: Tensor, strength: float = 1e-3) -> Tensor:
    """Returns `[outputs, inputs]` weights that map rows of x to rows of y, by ridge regression."""
    gram = (x.T @ x).double()
    damped = gram + strength * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(damped, (x.T @ y).double()).T.float().contiguous()


def _load_tensors(source: str) -> Tensors:
    files = fetch_weight_files(source)
    tensors: Tensors = {}
    for file in {header.file for header in read_headers(files).values()}:
        tensors |= load_file(file)
    _, notices = take_from_others(files, wanted=())
    for notice in notices:
        log.warning("%s", notice)
    return tensors


class Llama:
    def __init__(self, source: str) -> None:
        self.source = pin_source(source)
        self.folder, raw = fetch_config(self.source)
        if raw.get("model_type") != "llama":
            raise InputError(f"{source}: model_type is {raw.get('model_type')!r}, and only llama can be converted")
        for key in ("attention_bias", "mlp_bias", "quantization_config"):
            if raw.get(key):
                raise InputError(f"{source}: {key} is set, which cannot be converted")
        self.config: Any = AutoConfig.from_pretrained(self.folder, attn_implementation="sdpa")
        self.rotary = LlamaRotaryEmbedding(self.config)
        if self.rotary.rope_type not in ("default", "linear", "llama3"):
            raise InputError(f"{source}: {self.rotary.rope_type} RoPE cannot be converted")
        self.tensors = _load_tensors(self.source)
        numbers = range(self.config.num_hidden_layers)
        self.layers = [with_prefix(self.tensors, f"model.layers.{number}.") for number in numbers]
        self.embedding = self.tensors["model.embed_tokens.weight"]
        self.head = self.tensors.get("lm_head.weight", self.embedding)

    @property
    def converted_dtype(self) -> str:
        return "bfloat16" if self.embedding.dtype == torch.bfloat16 else "float32"

    def passages(self, text: str, count: int) -> Tensor:
        """Returns `[count, tokens]` token ids, evenly spread over the text. A short text gives fewer passages."""
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
        length = min(_PASSAGE_TOKENS, self.config.max_position_embeddings)
        if len(tokens) < length:
            raise InputError(f"the text has {len(tokens)} tokens, and calibration needs at least {length}")
        stride = max(length, len(tokens) // count)
        return tokens.unfold(0, length, stride)[:count]

    def decoder_layer(self, layer: Tensors | None) -> Any:
        """Returns transformers' module for a layer. Without tensors, its weights are random."""
        module = LlamaDecoderLayer(self.config, 0)
        if layer:
            module.load_state_dict({name: layer[name] for name in module.state_dict()})
        return module

    def run_layer(self, module: Any, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[1])[None]
        return module(x, position_embeddings=self.rotary(x, positions))

    def mtp_input(self, mtp: Tensors, tokens: Tensor, previous_hidden: Tensor) -> Tensor:
        """Returns what `eh_proj` reads: each token's embedding beside the hidden state before that token."""
        eps = self.config.rms_norm_eps
        embedded = rms_norm(self.embedding[tokens].float(), mtp["enorm.weight"], eps)
        hidden = rms_norm(previous_hidden, mtp["hnorm.weight"], eps)
        return torch.cat([embedded, hidden], -1)

    @torch.no_grad()
    def attention_inputs(self, tokens: Tensor, mtp: Tensors) -> Iterator[Tensor]:
        """Yields what each layer's attention reads, `[passages, tokens, width]`. The MTP layer comes last."""
        eps = self.config.rms_norm_eps
        x = self.embedding[tokens].float()
        for layer in self.layers:
            yield rms_norm(x, layer["input_layernorm.weight"], eps)
            x = self.run_layer(self.decoder_layer(layer), x)
        if mtp:
            hidden = rms_norm(x, self.tensors["model.norm.weight"], eps)
            x = self.mtp_input(mtp, tokens[:, 1:], hidden[:, :-1]) @ mtp["eh_proj.weight"].float().T
            yield rms_norm(x, mtp["input_layernorm.weight"], eps)

    def complex_projection(self, layer: Tensors, module: str) -> Tensor:
        """Returns `q_proj` or `k_proj` as complex `[heads, frequencies, width]`, so that RoPE is a multiplication."""
        weight = layer[f"self_attn.{module}.weight"].float()
        real, imaginary = weight.unflatten(0, (-1, 2, self.config.head_dim // 2)).unbind(1)
        return torch.complex(real, imaginary)

    def project(self, layer: Tensors, module: str, x: Tensor) -> Tensor:
        """Returns queries or keys of `[tokens, width]` before RoPE, as complex `[heads, tokens, frequencies]`."""
        return x.to(torch.complex64) @ self.complex_projection(layer, module).mT

    def rotations(self, num_tokens: int) -> Tensor:
        """Returns what RoPE multiplies by, as complex `[tokens, frequencies]`."""
        angles = torch.arange(num_tokens)[:, None] * self.rotary.inv_freq
        return torch.polar(torch.ones_like(angles), angles)

    def attention_logits(self, layer: Tensors, x: Tensor) -> Tensor:
        """Returns one passage's causal attention logits, `[heads, tokens, tokens]`."""
        num_tokens = len(x)
        rotations = self.rotations(num_tokens)
        q = torch.view_as_real(self.project(layer, "q_proj", x) * rotations).flatten(2)
        k = torch.view_as_real(self.project(layer, "k_proj", x) * rotations).flatten(2)
        k = k.repeat_interleave(len(q) // len(k), 0)
        logits = q @ k.mT * self.config.head_dim**-0.5
        causal_mask = torch.full((num_tokens, num_tokens), -torch.inf).triu(1)
        return logits + causal_mask

    def regress_log_sum_exp(self, layer: Tensors, x: Tensor) -> Tensor:
        """Fits each head's log-sum-exp, and then the constant 1, as linear functions of x: `[heads + 1, width]`."""
        log_sum_exps = torch.stack([self.attention_logits(layer, passage).logsumexp(-1).T for passage in x])
        targets = torch.cat([log_sum_exps, torch.ones_like(log_sum_exps[..., :1])], -1)
        first_row = x.shape[1] // 8  # earlier rows see few keys, and never need the indexer
        return ridge(x[:, first_row:].flatten(0, 1), targets[:, first_row:].flatten(0, 1))
