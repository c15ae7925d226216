"""DSpark's drafts after a whole sequence, in float64. It has no cache, and shares no code with kvbaton.

`tests/llama_cpp/dspark.py` has the second judge.
"""

from functools import partial

import torch

from tests.support.oracle import oracle
from tests.support.plain_v41 import PlainV41


class PlainDsparkV41(PlainV41):
    MARKOV_MODULES = ("embed", "head")

    def tapped_streams(self, tokens):
        self.logits(tokens)
        return [self.layer_inputs[number] for number in self.config["dspark_target_layer_ids"]]

    def head_weights(self, prefix, streams, read_weights):
        """Returns the weights with which the output head reads the streams."""
        return read_weights

    def block_attention(self, prefix, context, x):
        """Every row sees the same window of the context, and the whole block."""
        stored, own = torch.arange(len(context) + len(x)).split([len(context), len(x)])
        window = self.window_keys(prefix, context, stored)[-self.config["sliding_window"] :]
        keys = torch.cat([window, self.window_keys(prefix, x, own)])
        return self.attend(prefix, x, own, keys, torch.ones(len(x), len(keys), dtype=torch.bool))

    def draft_logits(self, tokens):
        """Of each greedy draft of a block. The last token is the pending one."""
        config = self.config
        *committed, pending = tokens
        taps = torch.cat([streams.mean(1) for streams in self.tapped_streams(committed)], 1)
        context = self.norm(self.linear(taps, "mtp.0.main_proj"), "mtp.0.main_norm")
        block = [pending] + [config["dspark_noise_token_id"]] * (config["dspark_block_size"] - 1)
        streams, read_weights = self.tensors["embed.weight"][block][:, None].expand(-1, 4, -1), None
        for prefix in "mtp.0", "mtp.1", "mtp.2":
            blocks = {
                "attn": partial(self.block_attention, prefix, context),
                "ffn": partial(self.moe, prefix, experts_per_token=config.get("dspark_num_experts_per_tok")),
            }
            for name, run in blocks.items():
                streams, read_weights = self.sublayer(prefix, name, streams, read_weights, run)
        collapsed = self.collapse(streams, self.head_weights("mtp.2", streams, read_weights))
        logits = self.linear(self.norm(collapsed, "mtp.2.norm"), "head")
        embedding, head = (self.tensors[f"mtp.2.markov_head.{module}.weight"] for module in self.MARKOV_MODULES)
        previous = pending
        for row in logits:
            row += head @ embedding[previous]
            previous = row.argmax()
        return logits


class PlainDsparkV4(PlainDsparkV41):
    """Its taps come from transformers. Its layers differ from V4.1's in the three ways that follow."""

    MARKOV_MODULES = ("markov_w1", "markov_w2")

    def __init__(self, path):
        super().__init__(path)
        self.config.setdefault("rms_norm_eps", 1e-6)
        self._target, self._outputs = oracle(path), []
        for number in self.config["dspark_target_layer_ids"]:
            self._target.model.layers[number].register_forward_hook(lambda _, args, out: self._outputs.append(out[0]))

    def tapped_streams(self, tokens):
        self._outputs.clear()
        self._target(torch.tensor([tokens]))
        return [streams.double() for streams in self._outputs]

    def sublayer(self, prefix, name, streams, read_weights, block):
        """A sublayer reads the streams with its own weights."""
        _, own_weights = super().sublayer(prefix, name, streams, None, torch.zeros_like)
        return super().sublayer(prefix, name, streams, own_weights, block)

    def head_weights(self, prefix, streams, read_weights):
        """So does the head."""
        matrix, base, scale = (self.tensors[f"{prefix}.hc_head_{part}"] for part in ("fn", "base", "scale"))
        return (self.norm(streams.flatten(1)) @ matrix.T * scale + base).sigmoid() + self.config.get("hc_eps", 1e-6)

    def linear(self, x, module):
        """Each head's query is normed."""
        y = super().linear(x, module)
        return self.norm(y.unflatten(1, (-1, self.config["head_dim"]))).flatten(1) if module.endswith("wq_b") else y
