"""This kernel chooses each row's experts. A task is a row."""

import math
from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.simd import LANES, Pointer, exponentials, helper, largest, load, sigmoid, store
from kvbaton.kernels.operands import SCORINGS

_SIGMOID = SCORINGS.index("sigmoid")
_SOFTMAX = SCORINGS.index("softmax")
SCRATCH_PER_EXPERT = 5


class RouteArgs(NamedTuple):
    chosen: ArrayArg
    weights: ArrayArg
    logits: ArrayArg
    bias: ArrayArg  # one row, or absent
    tokens: Pointer
    table: ArrayArg  # of an `ExpertTable`, or absent
    scoring: int  # an index into SCORINGS. The rest are as in `Routing`
    normalize: bool
    scale: float
    groups: int
    groups_per_token: int
    experts_per_group_score: int


@helper
def _score(scores: Pointer, logits: Pointer, experts: int, scoring: int) -> None:
    if scoring == _SIGMOID:
        for i in range(0, experts, LANES):
            store(scores + i, experts - i, sigmoid(load(logits + i, experts - i, 0.0)))
    elif scoring == _SOFTMAX:
        total = exponentials(scores, logits, experts, largest(logits, experts), 1.0)
        for i in range(experts):
            scores[i] /= total
    else:  # sqrtsoftplus
        for i in range(experts):
            logit = np.float64(logits[i])
            scores[i] = math.sqrt(max(logit, 0.0) + math.log1p(math.exp(-abs(logit))))


@helper
def _best(scores: Pointer, count: int, taken: Pointer) -> int:
    """Returns the index of the highest score that is not yet taken, and marks it as taken."""
    best = -1
    for i in range(count):
        if taken[i] == 0 and (best < 0 or scores[i] > scores[best]):
            best = i
    taken[best] = 1
    return best


@helper
def _rule_out_groups(taken: Pointer, biased: Pointer, args: RouteArgs, scratch: Pointer) -> None:
    """Sets `taken` to 0 for the experts of the best expert groups, and to -1 for the others."""
    experts = args.logits.width
    size = experts // args.groups
    group_scores = scratch
    group_taken = scratch + args.groups
    for i in range(experts):
        taken[i] = 0
    for group in range(args.groups):
        members = biased + group * size
        group_scores[group] = 0
        group_taken[group] = 0
        for _ in range(min(args.experts_per_group_score, size)):
            group_scores[group] += members[_best(members, size, taken + group * size)]
    for _ in range(args.groups_per_token):
        _best(group_scores, args.groups, group_taken)
    for i in range(experts):
        taken[i] = 0 if group_taken[i // size] else -1


def route(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: RouteArgs = arguments[0]
    experts = args.logits.width
    chosen = at(args.chosen, row)
    scores = scratch
    biased = scratch + experts
    taken = scratch + 2 * experts
    _score(scores, at(args.logits, row), experts, args.scoring)
    total = 1e-20
    if args.table.rows:
        for i in range(args.table.width):
            chosen[i] = at(args.table, args.tokens[row])[i]
            total += scores[chosen[i]]
    else:
        for i in range(experts):
            biased[i] = scores[i] + args.bias.data[i] if args.bias.rows else scores[i]
        _rule_out_groups(taken, biased, args, scratch + 3 * experts)
        for _ in range(args.weights.width):
            total += scores[_best(biased, experts, taken)]
        count = 0
        for i in range(experts):
            if taken[i] > 0:
                chosen[count] = i
                count += 1
    for i in range(args.weights.width):
        at(args.weights, row)[i] = scores[chosen[i]] / (total if args.normalize else 1.0) * args.scale
