"""Kimi K3 on a whole sequence in float64, since transformers lacks it. It shares no code with the engine.

Its MLA is not absorbed, and it has no cache. `tests/llama_cpp` compares it with llama.cpp.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

LATENT_NORM_EPS = 1e-6  # Moonshot's code leaves these two norms at their class's default


class PlainKimiK3:
    def __init__(self, path):
        self.config = json.loads(Path(path, "config.json").read_text())["text_config"]
        stored = load_file(Path(path, "model.safetensors"))
        self.weights = {name.removeprefix("language_model."): tensor.double() for name, tensor in stored.items()}

    def linear(self, x, module):
        return x @ self.weights[f"{module}.weight"].T

    def norm(self, x, module, eps=None):
        return functional.rms_norm(
            x, x.shape[-1:], self.weights[f"{module}.weight"], eps or self.config["rms_norm_eps"]
        )

    def blend(self, vectors, module):
        stack = torch.stack(vectors)
        shares = self.linear(self.norm(stack, f"{module}_res_norm"), f"{module}_res_proj").softmax(0)
        return (shares * stack).sum(0)

    def kda(self, x, prefix):
        settings = self.config["linear_attn_config"]
        heads, width = settings["num_heads"], settings["head_dim"]

        def filtered(part):
            channels = functional.pad(self.linear(x, f"{prefix}.{part}_proj").T, (3, 0))
            taps = self.weights[f"{prefix}.{part}_conv1d.weight"]
            return functional.silu(functional.conv1d(channels, taps, groups=len(taps))).T.unflatten(1, (heads, width))

        queries, keys, values = map(filtered, "qkv")
        queries, keys = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (queries, keys))
        z = self.linear(self.linear(x, f"{prefix}.f_a_proj"), f"{prefix}.f_b_proj") + self.weights[f"{prefix}.dt_bias"]
        rates = self.weights[f"{prefix}.A_log"][:heads, None].exp()
        decays = (settings["gate_lower_bound"] * (rates * z.unflatten(1, (heads, width))).sigmoid()).exp()
        betas = self.linear(x, f"{prefix}.b_proj").sigmoid()
        state = x.new_zeros(heads, width, width)
        outputs = []
        for query, key, value, decay, beta in zip(queries, keys, values, decays, betas, strict=True):
            state = decay[..., None] * state
            state = state + torch.einsum("h,hk,hv->hkv", beta, key, value - torch.einsum("hkv,hk->hv", state, key))
            outputs.append(torch.einsum("hkv,hk->hv", state, query) / width**0.5)
        return self.gated_output(self.norm(torch.stack(outputs), f"{prefix}.o_norm"), x, prefix)

    def mla(self, x, prefix):
        config = self.config
        by_head = (config["num_attention_heads"], -1)
        low_rank = self.norm(self.linear(x, f"{prefix}.q_a_proj"), f"{prefix}.q_a_layernorm", LATENT_NORM_EPS)
        queries = self.linear(low_rank, f"{prefix}.q_b_proj").unflatten(1, by_head)
        down = self.linear(x, f"{prefix}.kv_a_proj_with_mqa")
        latents, shared_keys = down.split([config["kv_lora_rank"], config["qk_rope_head_dim"]], 1)
        up = self.linear(self.norm(latents, f"{prefix}.kv_a_layernorm", LATENT_NORM_EPS), f"{prefix}.kv_b_proj")
        own_keys, values = up.unflatten(1, by_head).split([config["qk_nope_head_dim"], config["v_head_dim"]], 2)
        keys = torch.cat([own_keys, shared_keys[:, None].expand(-1, by_head[0], -1)], 2)
        heads_first = (each.transpose(0, 1) for each in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(*heads_first, is_causal=True)
        return self.gated_output(attended.transpose(0, 1), x, prefix)

    def gated_output(self, heads, x, prefix):
        return self.linear(heads.flatten(1) * self.linear(x, f"{prefix}.g_proj").sigmoid(), f"{prefix}.o_proj")

    def mlp(self, x, prefix, modules=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(x, f"{prefix}.{module}") for module in modules[:2])
        a, b = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        return self.linear(a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh(), f"{prefix}.{modules[2]}")

    def moe(self, x, prefix):
        config = self.config
        scores = self.linear(x, f"{prefix}.gate").sigmoid()
        biased = scores + self.weights[f"{prefix}.gate.e_score_correction_bias"]
        shares = scores * torch.zeros_like(scores).scatter(1, biased.topk(config["num_experts_per_token"]).indices, 1)
        shares = shares / shares.sum(1, keepdim=True) * config["routed_scaling_factor"]
        latent = self.linear(x, f"{prefix}.routed_expert_down_proj")
        routed = sum(
            shares[:, expert, None] * self.mlp(latent, f"{prefix}.experts.{expert}", ("w1", "w3", "w2"))
            for expert in range(config["num_experts"])
        )
        routed = self.linear(self.norm(routed, f"{prefix}.routed_expert_norm"), f"{prefix}.routed_expert_up_proj")
        return routed + self.mlp(x, f"{prefix}.shared_experts")

    def logits(self, tokens):
        config = self.config
        frozen = []
        total = self.weights["model.embed_tokens.weight"][tokens]
        for layer in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{layer}"
            x = self.norm(self.blend([*frozen, total], f"{prefix}.self_attention"), f"{prefix}.input_layernorm")
            if layer % config["attn_res_block_size"] == 0:
                frozen.append(total)
                total = 0
            mixer = self.mla if layer + 1 in config["linear_attn_config"]["full_attn_layers"] else self.kda
            total = total + mixer(x, f"{prefix}.self_attn")
            x = self.norm(self.blend([*frozen, total], f"{prefix}.mlp"), f"{prefix}.post_attention_layernorm")
            is_dense = layer < config["first_k_dense_replace"]
            total = total + (self.mlp(x, f"{prefix}.mlp") if is_dense else self.moe(x, f"{prefix}.block_sparse_moe"))
        return self.linear(self.norm(self.blend([*frozen, total], "model.output_attn"), "model.norm"), "lm_head")


def token_logprobs(path, tokens):
    """Of each token but the first."""
    tokens = torch.tensor(tokens)
    return PlainKimiK3(path).logits(tokens[:-1]).log_softmax(1).gather(1, tokens[1:, None])[:, 0].tolist()
