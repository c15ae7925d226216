"""A Llama-architecture model as the converter sees it, and what can be measured by running it on some text."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.checkpoint import fetch_config
from kvbaton.engine.checkpoint.weight_files import fetch_weight_files, read_headers, take_from_others
from kvbaton.refusals import InputError
from kvbaton.tools.convert import default_model

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
WINDOW = 1024  # tokens per calibration passage


def with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight.float(), eps)


def ridge(x: Tensor, y: Tensor, strength: float = 1e-3) -> Tensor:
    """`[outputs, inputs]` weights that map rows of x to rows of y."""
    gram = (x.T @ x).double()
    damped = gram + strength * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(damped, (x.T @ y).double()).T.float().contiguous()


class Llama:
    def __init__(self, source: str) -> None:
        is_default = source == default_model.SOURCE and hub.is_hub_id(source)
        self.source = hub.pin(source, default_model.REVISION if is_default else None)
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
        files = fetch_weight_files(self.source)
        self.tensors: Tensors = {}
        for file in {stored.file for stored in read_headers(files).values()}:
            self.tensors |= load_file(file)
        _, notices = take_from_others(files, wanted=())
        for notice in notices:
            log.warning("%s", notice)
        self.layers = [with_prefix(self.tensors, f"model.layers.{i}.") for i in range(self.config.num_hidden_layers)]
        self.embedding = self.tensors["model.embed_tokens.weight"]

    def passages(self, text: str, count: int) -> Tensor:
        """`[count, WINDOW]` tokens, evenly spread over the text."""
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
        window = min(WINDOW, self.config.max_position_embeddings)
        if len(tokens) < window:
            raise InputError(f"the text has {len(tokens)} tokens, and calibration needs at least {window}")
        return tokens.unfold(0, window, max(window, len(tokens) // count))[:count]

    def module(self, layer: Tensors | None) -> Any:
        module = LlamaDecoderLayer(self.config, 0)
        if layer:
            module.load_state_dict({name: layer[name] for name in module.state_dict()})
        return module

    def run(self, module: Any, x: Tensor) -> Tensor:
        return module(x, position_embeddings=self.rotary(x, torch.arange(x.shape[1])[None]))

    def mtp_input(self, mtp: Tensors, tokens: Tensor, before: Tensor) -> Tensor:
        eps = self.config.rms_norm_eps
        embedded = rms_norm(self.embedding[tokens].float(), mtp["enorm.weight"], eps)
        return torch.cat([embedded, rms_norm(before, mtp["hnorm.weight"], eps)], -1)

    @torch.no_grad()
    def attention_inputs(self, tokens: Tensor, mtp: Tensors) -> Iterator[Tensor]:
        """What each layer's attention reads, `[passages, tokens, width]`; the MTP layer's comes last."""
        x, eps = self.embedding[tokens].float(), self.config.rms_norm_eps
        for layer in self.layers:
            yield rms_norm(x, layer["input_layernorm.weight"], eps)
            x = self.run(self.module(layer), x)
        if mtp:
            hidden = rms_norm(x, self.tensors["model.norm.weight"], eps)
            x = self.mtp_input(mtp, tokens[:, 1:], hidden[:, :-1]) @ mtp["eh_proj.weight"].float().T
            yield rms_norm(x, mtp["input_layernorm.weight"], eps)

    def pairs(self, weight: Tensor) -> Tensor:
        """A query or key projection as complex `[heads, frequencies, width]`, so that RoPE is a multiplication."""
        real, imaginary = weight.float().unflatten(0, (-1, 2, self.config.head_dim // 2)).unbind(1)
        return torch.complex(real, imaginary)

    def rotated(self, weight: Tensor, x: Tensor) -> Tensor:
        """One passage's queries or keys after RoPE, complex `[heads, tokens, frequencies]`."""
        angles = torch.arange(len(x))[:, None] * self.rotary.inv_freq
        return (x.to(torch.complex64) @ self.pairs(weight).mT) * torch.polar(torch.ones_like(angles), angles)

    def logits(self, layer: Tensors, x: Tensor) -> Tensor:
        """One passage's causal attention logits, `[heads, tokens, tokens]`."""
        q, k = (torch.view_as_real(self.rotated(layer[f"self_attn.{p}_proj.weight"], x)).flatten(2) for p in "qk")
        logits = q @ k.repeat_interleave(len(q) // len(k), 0).mT * self.config.head_dim**-0.5
        return logits + torch.full((len(x), len(x)), -torch.inf).triu(1)

    def regress(self, layer: Tensors, x: Tensor) -> Tensor:
        """`[heads + 1, width]`: each head's log-sum-exp, then the constant 1, as linear functions of the input."""
        totals = torch.stack([self.logits(layer, passage).logsumexp(-1).T for passage in x])
        targets = torch.cat([totals, torch.ones_like(totals[..., :1])], -1)
        late = x.shape[1] // 8  # early rows see few keys, and never need the indexer
        return ridge(x[:, late:].flatten(0, 1), targets[:, late:].flatten(0, 1))
