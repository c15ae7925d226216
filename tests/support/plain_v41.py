"""DeepSeek-V4.1 over a whole sequence, in float64. It has no cache, and shares no code with kvbaton.

transformers has no such model. `tests/llama_cpp/deepseek_v41.py` has the second judge.
"""

import json
import math
import re
import unicodedata
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn.functional import pad, silu, softplus


def token_classes(tokenizer):
    classes, numbers = [], {}
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        decomposed = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        plain = "".join(char.lower() for char in decomposed if not unicodedata.category(char).startswith("M"))
        plain = re.sub("[ \t\r\n]+", " ", plain)
        key = plain if plain == " " else re.sub(r"^[^\S\x1c-\x1f]+|[^\S\x1c-\x1f]+\Z", "", plain) or text
        classes.append(numbers.setdefault(tokenizer.id_to_token(token) if "\ufffd" in text else key, len(numbers)))
    return classes


def keep_best(scores, k):
    """Returns a mask of each row's best finite scores. Ties go to the earlier one."""
    best = scores.sort(descending=True, stable=True).indices[:, :k]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, best, True) & (scores > -math.inf)


class PlainV41:
    """A method's `prefix` starts the names of its tensors, such as "layers.3"."""

    def __init__(self, path, tensors=None):
        self.config = json.loads(Path(path, "config.json").read_text())
        tensors = tensors or load_file(Path(path, "model.safetensors"))
        self.tensors = {name: tensor.double() for name, tensor in tensors.items()}
        self.classes = token_classes(Tokenizer.from_file(str(Path(path, "tokenizer.json"))))
        self.layer_inputs = []  # of the last sequence: each layer's streams, after any Engram

    def linear(self, x, module):
        return x @ self.tensors[f"{module}.weight"].T

    def norm(self, x, module=None):
        normed = x * (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
        return normed * self.tensors[f"{module}.weight"] if module else normed

    def rope(self, x, positions, has_entries=False):
        """Rotates the last channels of `[rows, width]` or `[rows, heads, width]`, in adjacent pairs."""
        width = self.config["qk_rope_head_dim"]
        theta = self.config["compress_rope_theta" if has_entries else "rope_theta"]
        pair = torch.arange(width // 2).double()
        frequencies = theta ** (-2 * pair / width)
        if has_entries and (yarn := self.config.get("rope_scaling")):
            turns = (yarn.get("beta_fast", 32), yarn.get("beta_slow", 1))
            length = yarn["original_max_position_embeddings"]
            low, high = (width * math.log(length / (2 * math.pi * each)) / (2 * math.log(theta)) for each in turns)
            low, high = max(math.floor(low), 0), min(math.ceil(high), width - 1)
            stretched = ((pair - low) / max(high - low, 1e-3)).clamp(0, 1)
            frequencies = frequencies * (1 - stretched + stretched / yarn["factor"])
        angles = positions.view(-1, *[1] * (x.ndim - 1)) * frequencies
        pairs = torch.view_as_complex(x[..., -width:].unflatten(-1, (-1, 2)).contiguous())
        return torch.cat([x[..., :-width], torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)], -1)

    def sublayer(self, prefix, name, streams, read_weights, block):
        """Returns the new streams, and the weights with which the next sublayer reads them."""
        eps = self.config.get("hc_eps", 1e-6)
        matrix, base, scale = (self.tensors[f"{prefix}.hc_{name}_{part}"] for part in ("fn", "base", "scale"))
        logits = self.norm(streams.flatten(1)) @ matrix.T * scale.repeat_interleave(torch.tensor([4, 4, 16])) + base
        read, write, mix = logits.split([4, 4, 16], 1)
        mix = mix.view(-1, 4, 4).softmax(2) + eps
        mix = mix / (mix.sum(1, keepdim=True) + eps)
        for _ in range(self.config.get("hc_sinkhorn_iters", 20) - 1):
            mix = mix / (mix.sum(2, keepdim=True) + eps)
            mix = mix / (mix.sum(1, keepdim=True) + eps)
        update = block(self.norm(self.collapse(streams, read_weights), f"{prefix}.{name}_norm"))
        return 2 * write.sigmoid()[..., None] * update[:, None] + mix.mT @ streams, read.sigmoid() + eps

    def collapse(self, streams, read_weights):
        """The first sublayer has no weights yet."""
        return streams[:, 0] if read_weights is None else (read_weights[..., None] * streams).sum(1)

    def mlp(self, prefix, x):
        limit = self.config["swiglu_limit"]
        gate, up = self.linear(x, f"{prefix}.w1"), self.linear(x, f"{prefix}.w3")
        return self.linear(silu(gate.clamp(max=limit)) * up.clamp(-limit, limit), f"{prefix}.w2")

    def moe(self, prefix, x, experts_per_token=None):
        scores = softplus(self.linear(x, f"{prefix}.ffn.gate")).sqrt()
        biased = scores + self.tensors[f"{prefix}.ffn.gate.bias"]
        weights = scores * keep_best(biased, experts_per_token or self.config["num_experts_per_tok"])
        weights = weights / weights.sum(1, keepdim=True) * self.config.get("routed_scaling_factor", 1.5)
        routed = (weights[:, [n]] * self.mlp(f"{prefix}.ffn.experts.{n}", x) for n in range(scores.shape[1]))
        return sum(routed) + self.mlp(f"{prefix}.ffn.shared_experts", x)

    def low_rank_query(self, prefix, x):
        return self.norm(self.linear(x, f"{prefix}.attn.wq_a"), f"{prefix}.attn.q_norm")

    def window_keys(self, prefix, x, positions, has_entries=False):
        keys = self.norm(self.linear(x, f"{prefix}.attn.wkv"), f"{prefix}.attn.kv_norm")
        return self.rope(keys, positions, has_entries)

    def attend(self, prefix, x, positions, keys, is_visible, has_entries=False):
        """`is_visible` is `[rows, keys]`."""
        width, num_groups = self.config["head_dim"], self.config["o_groups"]
        query = self.linear(self.low_rank_query(prefix, x), f"{prefix}.attn.wq_b").unflatten(1, (-1, width))
        scores = self.rope(query, positions, has_entries) @ keys.T / math.sqrt(width)
        scores = scores.masked_fill(~is_visible[:, None], -math.inf)
        sinks = self.tensors[f"{prefix}.attn.attn_sink"][None, :, None].expand(len(x), -1, 1)
        attended = self.rope(torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ keys, -positions, has_entries)
        by_group = self.tensors[f"{prefix}.attn.wo_a.weight"].unflatten(0, (num_groups, -1))
        low_rank = torch.einsum("tgi,goi->tgo", attended.reshape(len(x), num_groups, -1), by_group)
        return self.linear(low_rank.flatten(1), f"{prefix}.attn.wo_b")

    def make_entries(self, prefix, x, ratio):
        """Returns the entries and their index keys."""
        x = x[: len(x) // ratio * ratio]
        pooled = self.linear(x, f"{prefix}.attn.compressor.wkv")
        if ratio > 1:
            shares = self.linear(x, f"{prefix}.attn.compressor.wgate").unflatten(0, (-1, ratio)).softmax(1)
            pooled = (pooled.unflatten(0, (-1, ratio)) * shares).sum(1)
        entries = self.norm(pooled, f"{prefix}.attn.compressor.norm")
        index_keys = self.norm(self.linear(entries, f"{prefix}.attn.indexer.wk"), f"{prefix}.attn.indexer.k_norm")
        return [self.rope(keys, torch.arange(0, len(x), ratio), True) for keys in (entries, index_keys)]

    def select(self, number, x, shared):
        config, prefix, positions = self.config, f"layers.{number}", torch.arange(len(x))
        query = self.linear(self.low_rank_query(prefix, x), f"{prefix}.attn.indexer.wq_b")
        query = self.rope(query.unflatten(1, (config["index_n_heads"], -1)), positions, True)
        head_weights = self.linear(x, f"{prefix}.attn.indexer.weights_proj")
        scores = ((query @ shared["index keys"].T).relu() * head_weights[..., None]).sum(1)
        num_visible = (positions[:, None] + 1) // config["compress_ratios"][number]
        scores = scores.masked_fill(torch.arange(scores.shape[1]) >= num_visible, -math.inf)
        if number == config.get("candidate_source_layer_id"):
            size = config["candidate_block_size"]
            best = pad(scores, (0, -scores.shape[1] % size), value=-math.inf).unflatten(1, (-1, size)).amax(2)
            best = best.masked_fill(torch.arange(best.shape[1]) == (num_visible - 1) // size, math.inf)
            blocks = keep_best(best, config["candidate_topk_blocks"])
            shared["candidates"] = blocks.repeat_interleave(size, 1)[:, : scores.shape[1]]
        elif "candidates" in shared:
            scores = scores.masked_fill(~shared["candidates"], -math.inf)
        return keep_best(scores, config["index_topk"])

    def attention(self, number, x, shared):
        """`shared` has what earlier layers have left for this one."""
        config, prefix, positions = self.config, f"layers.{number}", torch.arange(len(x))
        ratio = config["compress_ratios"][number]
        if number in config["kv_source_layer_ids"]:
            shared["entries"], shared["index keys"] = self.make_entries(prefix, x, ratio)
        if number in config["index_source_layer_ids"]:
            shared["selection"] = self.select(number, x, shared)
        keys = self.window_keys(prefix, x, positions, ratio > 0)
        distances = positions[:, None] - positions
        is_visible = (distances >= 0) & (distances < config["sliding_window"])
        if ratio:
            keys, is_visible = torch.cat([keys, shared["entries"]]), torch.cat([is_visible, shared["selection"]], 1)
        return self.attend(prefix, x, positions, keys, is_visible, ratio > 0)

    def table_rows(self, number, tokens):
        config = self.config
        longest, num_heads = config["engram_max_ngram_size"], config["engram_n_heads"]
        per_layer = (longest - 1) * num_heads
        first = config["engram_layer_ids"].index(number) * per_layer
        all_primes = (n for n in count(config["engram_vocab_size"]) if all(n % divisor for divisor in range(2, n)))
        primes = list(islice(all_primes, first, first + per_layer))
        bound = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2
        multipliers = (2 * np.random.default_rng(10007 * number).integers(0, bound, longest) + 1).tolist()
        padding = self.classes[config["engram_pad_token_id"]]
        classes = [self.classes[token] if token < len(self.classes) else padding for token in tokens]
        rows = []
        for position in range(len(tokens)):
            for head, prime in enumerate(primes):
                hashed = 0
                for back in range(2 + head // num_heads):
                    hashed ^= multipliers[back] * (classes[position - back] if back <= position else padding)
                rows.append(sum(primes[:head]) + hashed % prime)
        return self.tensors[f"layers.{number}.engram.embed.weight"][rows].view(len(tokens), -1)

    def engram(self, number, streams, tokens):
        prefix = f"layers.{number}.engram"
        projected = self.linear(self.table_rows(number, tokens), f"{prefix}.wkv").view(len(tokens), 5, -1)
        weights = self.tensors[f"{prefix}.q_weight"] * self.tensors[f"{prefix}.k_weight"]
        match = (self.norm(streams) * self.norm(projected[:, :4]) * weights).sum(2) / math.sqrt(streams.shape[2])
        return streams + match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid()[..., None] * projected[:, 4:]

    def logits(self, tokens):
        streams = self.tensors["embed.weight"][tokens][:, None].expand(-1, 4, -1)
        read_weights, shared, self.layer_inputs = None, {}, []
        for number in range(self.config["num_hidden_layers"]):
            prefix = f"layers.{number}"
            if number in self.config.get("engram_layer_ids", ()):
                streams = self.engram(number, streams, tokens)
            self.layer_inputs.append(streams)
            blocks = {
                "attn": lambda x, number=number: self.attention(number, x, shared),
                "ffn": lambda x, prefix=prefix: self.moe(prefix, x),
            }
            for name, block in blocks.items():
                streams, read_weights = self.sublayer(prefix, name, streams, read_weights, block)
        return self.linear(self.norm(self.collapse(streams, read_weights), "norm"), "head")

    def token_logprobs(self, tokens):
        """Of each token but the first."""
        return self.logits(tokens[:-1]).log_softmax(1).gather(1, torch.tensor(tokens)[1:, None])[:, 0].tolist()
