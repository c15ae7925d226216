"""Chooses each row's experts. A task is a row."""

import math

import numpy as np

from kvbaton.kernels.cpu.compiler import at
from kvbaton.kernels.cpu.simd import LANES, Pointer, exponentials, helper, largest, load, sigmoid, store
from kvbaton.kernels.ops import SCORINGS

_SIGMOID, _SOFTMAX = SCORINGS.index("sigmoid"), SCORINGS.index("softmax")
SCRATCH_PER_EXPERT = 5


@helper
def _score(scores: Pointer, logits: Pointer, experts: int, scoring: int) -> None:
    if scoring == _SIGMOID:
        for i in range(0, experts, LANES):
            store(scores + i, experts - i, sigmoid(load(logits + i, experts - i, 0.0)))
    elif scoring == _SOFTMAX:
        total = exponentials(scores, logits, experts, largest(logits, experts), 1.0)
        for i in range(experts):
            scores[i] /= total
    else:
        for i in range(experts):
            logit = np.float64(logits[i])
            scores[i] = math.sqrt(max(logit, 0.0) + math.log1p(math.exp(-abs(logit))))


@helper
def _best(scores: Pointer, count: int, taken: Pointer) -> int:
    """Mark and return the highest score not yet taken."""
    best = -1
    for i in range(count):
        if taken[i] == 0 and (best < 0 or scores[i] > scores[best]):
            best = i
    taken[best] = 1
    return best


@helper
def _rule_out_groups(taken: Pointer, choice: Pointer, experts: int, rule: tuple[int, ...], scratch: Pointer) -> None:
    """`taken` becomes 0 for the experts of the best groups, and -1 for the others."""
    groups, groups_per_token, experts_per_group_score = rule
    size, group_scores, group_taken = experts // groups, scratch, scratch + groups
    for i in range(experts):
        taken[i] = 0
    for group in range(groups):
        members = choice + group * size
        group_scores[group], group_taken[group] = 0, 0
        for _ in range(min(experts_per_group_score, size)):
            group_scores[group] += members[_best(members, size, taken + group * size)]
    for _ in range(groups_per_token):
        _best(group_scores, groups, group_taken)
    for i in range(experts):
        taken[i] = 0 if group_taken[i // size] else -1


def route(args: Pointer, row: int, scratch: Pointer) -> None:
    all_chosen, weights, logits, bias, tokens, table, scoring, normalize, scale = args[0][:9]
    experts, chosen = logits.width, at(all_chosen, row)
    scores, choice, taken = scratch, scratch + experts, scratch + 2 * experts
    _score(scores, at(logits, row), experts, scoring)
    total = 1e-20
    if table.rows:
        for i in range(table.width):
            chosen[i] = at(table, tokens[row])[i]
            total += scores[chosen[i]]
    else:
        for i in range(experts):
            choice[i] = scores[i] + bias.data[i] if bias.rows else scores[i]
        _rule_out_groups(taken, choice, experts, args[0][9:], scratch + 3 * experts)
        for _ in range(weights.width):
            total += scores[_best(choice, experts, taken)]
        count = 0
        for i in range(experts):
            if taken[i] > 0:
                chosen[count] = i
                count += 1
    for i in range(weights.width):
        at(weights, row)[i] = scores[chosen[i]] / (total if normalize else 1.0) * scale
