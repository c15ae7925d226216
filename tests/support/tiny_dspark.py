"""What turns a tiny DeepSeek-V4 or V4.1 checkpoint into one with DSpark, whose drafts are right about half the time."""

import torch

# Every stage of up to four has a tap, or passes earlier taps on without one.
KEYS = {
    "dspark_block_size": 5,
    "dspark_markov_rank": 56,
    "dspark_noise_token_id": 259,
    "dspark_target_layer_ids": [0, 1, 3],
}
# Its pages may be as short as 8 tokens, so that a window lies in three of them.
V4 = KEYS | {"compress_ratios": [0, 4, 128, 4, 0, 0, 0], "compress_rate_hca": 8}
# As published, its layers have fewer experts than the model's. Two of the tapped layers begin with Engram.
V41 = KEYS | {
    "compress_ratios": [0, 2, 2, 1, 1, 1, 0, 0, 0],
    "num_nextn_predict_layers": 3,
    "dspark_target_layer_ids": [0, 1, 4],
    "dspark_n_routed_experts": 6,
    "dspark_num_experts_per_tok": 2,
}


def teach(tensors):
    """A tiny target model mostly follows its last token. So the Markov head gets its embedding and its head.

    The draft layers then add enough to the logits that a wrong key changes the drafts.
    """
    markov = [name for name in tensors if "markov_head" in name]  # the embedding comes first
    for name, source in zip(markov, ("embed.weight", "head.weight"), strict=False):
        width = min(tensors[name].shape[1], tensors[source].shape[1])
        tensors[name][:, :width] = tensors[source][:, :width]
    for name, tensor in tensors.items() if markov else ():
        if name.startswith("mtp.") and name.endswith(".norm.weight"):
            tensor *= 0.2
        elif name.startswith("mtp.") and name.endswith("wo_b.weight"):
            tensor *= 10
    return tensors


def watch_draft_logits(engine, monkeypatch, forced=()):
    """Returns a list that will get a copy of the logits of each depth, in each step.

    The first calls of the Markov head get the `forced` tokens in place of the real ones.
    """
    dspark, seen = engine.runner.newest.model.dspark, []
    add_bias = dspark.add_markov_bias

    def watched(logits, previous_tokens):
        if len(seen) < len(forced):
            previous_tokens = previous_tokens.new_tensor([forced[len(seen)]])
        seen.append(torch.clone(add_bias(logits, previous_tokens)))
        return seen[-1]

    monkeypatch.setattr(dspark, "add_markov_bias", watched)
    return seen


def gguf_name(name, usual_name):
    """Returns a tensor's name in the drafter's own file. `usual_name` gives those of the model's file."""
    _, number, rest = name.split(".", 2)
    own_names = {
        "main_proj.weight": "fc.weight",
        "main_norm.weight": "enc.output_norm.weight",
        "markov_head.markov_w1.weight": "markov_w1.weight",
        "markov_head.markov_w2.weight": "markov_w2.weight",
    }
    if rest in own_names:
        return own_names[rest]
    return usual_name(rest if rest.startswith(("norm.", "hc_head")) else f"layers.{number}.{rest}")


def gguf_metadata(v4_metadata, config):
    """The converter repeats the model's keys, under the name of another architecture."""
    return {key.replace("deepseek4.", "dflash."): value for key, value in v4_metadata.items()} | {
        "general.architecture": "dflash",
        "dflash.block_count": config.dspark.num_layers,
        "dflash.block_size": config.dspark.block_size,
        "dflash.target_layers": [layer + 1 for layer in config.dspark.target_layer_ids],
        "tokenizer.ggml.mask_token_id": config.dspark.noise_token_id,
    }
