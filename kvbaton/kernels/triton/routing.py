"""These kernels choose each row's experts, and list each expert's rows.

A program takes ROWS rows, with a column for each expert.
"""

from kvbaton.kernels.triton.common import Tile, View, is_last, jit, tl


@jit
def _list_pairs(
    order: Tile, counts: Tile, counters: Tile, capacity: Tile, expert: Tile, pair: Tile, live: Tile, SIZE: tl.constexpr
) -> None:
    """Lists each expert's (token, choice) pairs in `order[expert]`. Their order changes no result."""
    place = tl.atomic_add(counters + 1 + expert, 1, live, sem="relaxed")
    tl.store(order + expert.to(tl.int64) * capacity + place, pair, live)
    if is_last(counters, tl.num_programs(0)):
        every = tl.arange(0, SIZE)
        tl.store(counts + every, tl.atomic_xchg(counters + 1 + every, 0, sem="relaxed"))


@jit(do_not_specialize=["pairs", "experts"])
def list_pairs(
    order: Tile,
    counts: Tile,
    counters: Tile,
    chosen: Tile,
    pairs: Tile,
    experts: Tile,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Makes the lists for choices that did not come straight from `route`."""
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(chosen + pair, pair < pairs, -1)
    _list_pairs(order, counts, counters, pairs, expert, pair, (expert >= 0) & (expert < experts), SIZE)


@jit
def _scores(logit: Tile, real: Tile, SCORING: tl.constexpr) -> Tile:
    logit = tl.where(logit == logit, logit, -87.0)  # even NaN gets real experts
    if SCORING == "sigmoid":
        score = 1 / (1 + tl.exp(tl.minimum(-logit, 87.0)))
    elif SCORING == "softmax":
        logit = tl.where(real, tl.minimum(tl.maximum(logit, -1e30), 1e30), float("-inf"))
        score = tl.exp(logit - tl.max(logit, 1)[:, None])
        score /= tl.sum(score, 1)[:, None]
    else:
        small = tl.exp(-tl.abs(logit))
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))  # 1 + small would round its digits away
        score = tl.sqrt_rn(tl.maximum(logit, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small)))
    return score


@jit
def _mark_best(scores: Tile, count: tl.constexpr) -> Tile:
    """Marks the `count` highest scores of each row. Ties go to the first."""
    index = tl.arange(0, scores.shape[1])[None, :]
    taken = tl.full(scores.shape, False, tl.int1)
    for _ in range(count):
        taken |= index == tl.argmax(tl.where(taken, float("-inf"), scores), 1)[:, None]
    return taken


@jit
def _in_best_groups(
    choice: Tile, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, LEADERS: tl.constexpr
) -> Tile:
    """Marks the experts of each row's best expert groups. A group's score is its best LEADERS' sum."""
    expert = tl.arange(0, choice.shape[1])[None, :]
    totals = tl.full(choice.shape, float("-inf"), tl.float32)  # in the first GROUPS columns
    for group in range(GROUPS):
        members = tl.where(expert // SIZE == group, choice, float("-inf"))
        total = tl.sum(tl.where(_mark_best(members, LEADERS), members, 0.0), 1)
        totals = tl.where(expert == group, total[:, None], totals)
    owners = tl.broadcast_to(tl.minimum(expert // SIZE, GROUPS - 1), choice.shape)
    return tl.gather(_mark_best(totals, KEPT_GROUPS).to(tl.int32), owners, 1) > 0


@jit(do_not_specialize=["rows"])
def route(
    chosen: View,
    weights: View,
    order: Tile,
    counts: Tile,
    counters: Tile,
    logits: View,
    bias: Tile,
    tokens: Tile,
    table: View,
    rows: Tile,
    scale: Tile,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    LEADERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    logit = tl.load(logits.data + row * logits.stride + column, (row < rows) & (column < EXPERTS), 0.0)
    score = _scores(logit, column < EXPERTS, SCORING)
    if table is not None:  # a column is then a choice
        taken = (row < rows) & (column < CHOICES)
        table_row = table.data + tl.load(tokens + row, row < rows, 0).to(tl.int64) * table.stride
        expert = tl.load(table_row + column, taken, 0)
        place = tl.broadcast_to(column, taken.shape)
        score = tl.gather(score, expert, 1)
    else:
        choice = tl.where(column < EXPERTS, score, float("-inf"))
        if bias is not None:
            choice += tl.load(bias + column, column < EXPERTS, 0.0)
        if KEPT_GROUPS < GROUPS:
            kept = _in_best_groups(choice, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS, LEADERS)
            choice = tl.where(kept, choice, float("-inf"))
        taken = _mark_best(choice, CHOICES)
        expert = tl.broadcast_to(column, taken.shape)
        place = tl.cumsum(taken.to(tl.int32), 1) - 1
    if NORMALIZE:
        score /= tl.sum(tl.where(taken, score, 0.0), 1)[:, None] + 1e-20
    taken &= row < rows
    tl.store(chosen.data + row * chosen.stride + place, expert, taken)
    tl.store(weights.data + row * weights.stride + place, score * scale, taken)
    _list_pairs(order, counts, counters, rows * CHOICES, expert, (row * CHOICES + place).to(tl.int32), taken, COLUMNS)
