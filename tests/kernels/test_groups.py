"""Selections of groups of tokens, as GLM-5.3-Flash's indexer makes them."""

import pytest
import torch

from kvbaton.kernels.operands import Rows, TokenGroups
from tests.kernels.backends import as_selection
from tests.kernels.inputs import ints


@pytest.mark.parametrize(("size", "first"), [(4, 0), (4, 1), (3, 1)])
def test_selected_groups_become_their_tokens_and_then_the_unfinished_groups(backend, size, first):
    torch.manual_seed(size + first)
    ops, page_size, k = backend.ops, 2 * size, 5
    positions = [first, *range(size - 1, size + 2), *range(k * size, (k + 2) * size), 40 * size]
    tables = torch.randperm(2 * 21).int().view(2, -1)
    rows = Rows(ints(positions), ints([position % 2 for position in positions]), tables, 42 * size)
    numbers, expected = [], []
    for position in positions:
        *whole, unfinished = (
            range(start, min(start + size, position + 1)) for start in range(first, position + 2, size)
        )
        chosen = [whole[index] for index in torch.randperm(len(whole))[:k].sort().values]
        numbers.append([group[-1] // size for group in chosen] + [0] * (k - len(chosen)))
        expected.append([token for group in (*chosen, unfinished) for token in group])
    selected = as_selection(ops, ints(numbers), rows, page_size // size)
    expanded = ops.expand_groups(selected, rows, TokenGroups(size, first, page_size))
    for row, tokens in enumerate(expected):
        wanted = as_selection(ops, ints([tokens]), rows.only(slice(row, row + 1)), page_size)
        assert expanded[row, : len(tokens)].tolist() == wanted[0].tolist()
