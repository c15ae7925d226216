"""GLM-5.3-Flash in transformers. That skips the MTP layer, which is put together here from its other parts."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import Glm5NextForConditionalGeneration, Glm5NextTextConfig, Glm5NextTextModel

from tests.support import oracle as common

PREFIX = "model.language_model."


@cache
def oracle(path):
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    model, info = Glm5NextForConditionalGeneration.from_pretrained(path, **options)
    assert not [name for name in info["missing_keys"] if ".visual." not in name]
    return model.requires_grad_(False)


def token_logprobs(path, tokens):
    return common.token_logprobs(oracle(path), tokens)


class PlainResidual(torch.nn.Module):
    """Stands for a block's gates. Every stream then stays equal to the first, and gains the block's output."""

    def forward(self, streams):
        batch, length, count, _ = streams.shape
        return torch.ones(batch, length, count), torch.eye(count).expand(batch, length, -1, -1), streams[:, :, 0]


class Mtp:
    """Runs the MTP layer over a whole sequence, as a model of one layer whose position 0 is token 1."""

    def __init__(self, path):
        self._target = oracle(path)
        raw = json.loads(Path(path, "config.json").read_text())["text_config"]
        prefix = f"{PREFIX}layers.{raw['num_hidden_layers']}."
        stored = load_file(Path(path, "model.safetensors"))
        self._own = own = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
        one_layer = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
        config = Glm5NextTextConfig(**raw | one_layer, experts_implementation="eager")
        self._model = Glm5NextTextModel(config).eval().requires_grad_(False)
        (layer,) = self._model.layers
        layer.attn_hc = layer.ffn_hc = PlainResidual()

        def stack(module):
            return torch.stack([own[f"mlp.experts.{n}.{module}_proj.weight"] for n in range(config.n_routed_experts)])

        experts = {"gate_up_proj": torch.cat([stack("gate"), stack("up")], 1), "down_proj": stack("down")}
        weights = own | {f"mlp.experts.{name}": weight for name, weight in experts.items()}
        layer.load_state_dict({name: weights[name] for name in layer.state_dict()})
        self._model.norm.weight.copy_(own["shared_head.norm.weight"])

    def _norm(self, x, module):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self._own[module], self._model.config.rms_norm_eps)

    def draft_logits(self, tokens, drafts):
        """Returns the logits from which each draft is drawn. The layer goes on from its own output."""
        text_model = self._target.model.language_model
        hidden = text_model(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(len(drafts)):
            embedded = text_model.embed_tokens(torch.tensor([tokens[1:] + drafts[:depth]]))
            both = torch.cat([self._norm(embedded, "enorm.weight"), self._norm(hidden, "hnorm.weight")], 2)
            output = self._model(inputs_embeds=both @ self._own["eh_proj.weight"].T).last_hidden_state
            hidden = torch.cat([hidden, output[:, -1:]], 1)
        return self._target.lm_head(hidden[0, len(tokens) - 1 :])
