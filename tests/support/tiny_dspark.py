"""What turns a tiny DeepSeek-V4 checkpoint into one with DSpark, whose drafts are right about half the time."""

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


def watch_draft_logits(engine, monkeypatch):
    """Returns a list that will get a copy of the logits of each depth, in each step."""
    dspark, seen = engine.runner.newest.model.dspark, []
    add_bias = dspark.add_markov_bias

    def watched(logits, previous_tokens):
        seen.append(torch.clone(add_bias(logits, previous_tokens)))
        return seen[-1]

    monkeypatch.setattr(dspark, "add_markov_bias", watched)
    return seen
