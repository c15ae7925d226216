"""Reads the `dspark_` keys of a config, which describe the checkpoint's block drafter."""

from itertools import pairwise
from typing import Any, NamedTuple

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

    def read(key: str, low: int, high: int, default: int | None = None) -> int:
        value = raw.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise _refusal(key, value, f"an integer from {low} to {high}")
        return value

    num_experts = read("dspark_n_routed_experts", 1, 2**15, raw["n_routed_experts"])
    # `compress_ratios` goes on past the target's layers. `num_nextn_predict_layers` may be 1 for three layers.
    num_extra_ratios = len(raw.get("compress_ratios", ())) - raw["num_hidden_layers"]
    return DsparkSettings(
        num_layers=num_extra_ratios if num_extra_ratios > 0 else _USUAL_NUM_LAYERS,
        block_size=read("dspark_block_size", 1, MAX_DRAFT_DEPTH),
        noise_token_id=read("dspark_noise_token_id", 0, raw["vocab_size"] - 1),
        markov_rank=read("dspark_markov_rank", 1, 2**15),
        target_layer_ids=_read_target_layers(raw),
        n_routed_experts=num_experts,
        num_experts_per_tok=read("dspark_num_experts_per_tok", 1, num_experts, raw["num_experts_per_tok"]),
    )


def _read_target_layers(raw: dict[str, Any]) -> tuple[int, ...]:
    ids = raw.get("dspark_target_layer_ids")
    num_layers = raw["num_hidden_layers"]
    are_numbers = isinstance(ids, list) and all(type(each) is int for each in ids)
    if ids and are_numbers and all(low < high for low, high in pairwise([-1, *ids, num_layers])):
        return tuple(ids)
    raise _refusal("dspark_target_layer_ids", ids, f"a list of layers below {num_layers}, in ascending order")


def _refusal(key: str, value: object, expected: str) -> InputError:
    found = "missing" if value is None else repr(value)
    return InputError(f"{key} is {found}, and must be {expected}; {_WAY_OUT}")
