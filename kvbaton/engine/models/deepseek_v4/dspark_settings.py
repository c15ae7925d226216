"""Reads the `dspark_` keys of a config, which describe the checkpoint's block drafter."""

from typing import Any, NamedTuple

from kvbaton.engine.models.layer_kinds import read_integer, read_layer_numbers
from kvbaton.engine.options import MAX_DRAFT_DEPTH
from kvbaton.refusals import InputError

CONFIG_KEYS = (
    "dspark_block_size",
    "dspark_markov_rank",
    "dspark_noise_token_id",
    "dspark_target_layer_ids",
    "dspark_n_routed_experts",
    "dspark_num_experts_per_tok",
)
_USUAL_NUM_LAYERS = 3
_WAY_OUT = "--no-draft-layers serves the model without DSpark"


class DsparkSettings(NamedTuple):
    num_layers: int
    block_size: int  # the rows of a pass, and so the most drafts
    noise_token_id: int  # fills the block after the pending token
    markov_rank: int
    target_layer_ids: tuple[int, ...]  # the target model's layers that are tapped, in ascending order
    n_routed_experts: int
    num_experts_per_tok: int


def read_dspark(raw: dict[str, Any]) -> DsparkSettings:
    """`raw` has been checked for the target model's own keys."""
    as_the_target = {f"dspark_{key}": raw[key] for key in ("n_routed_experts", "num_experts_per_tok")}
    try:
        return _read_keys(as_the_target | raw)
    except InputError as error:
        raise InputError(f"{error}; {_WAY_OUT}") from None


def _read_keys(raw: dict[str, Any]) -> DsparkSettings:
    num_experts = read_integer(raw, "dspark_n_routed_experts", 1, 2**15)
    # `compress_ratios` goes on past the target's layers. `num_nextn_predict_layers` may be 1 for three layers.
    num_extra_ratios = len(raw.get("compress_ratios", ())) - raw["num_hidden_layers"]
    return DsparkSettings(
        num_layers=num_extra_ratios if num_extra_ratios > 0 else _USUAL_NUM_LAYERS,
        block_size=read_integer(raw, "dspark_block_size", 1, MAX_DRAFT_DEPTH),
        noise_token_id=read_integer(raw, "dspark_noise_token_id", 0, raw["vocab_size"] - 1),
        markov_rank=read_integer(raw, "dspark_markov_rank", 1, 2**15),
        target_layer_ids=read_layer_numbers(raw, "dspark_target_layer_ids", may_be_empty=False),
        n_routed_experts=num_experts,
        num_experts_per_tok=read_integer(raw, "dspark_num_experts_per_tok", 1, num_experts),
    )
