"""Defines the order in which a GPU adds up a row's routed experts. Imports no torch.

The experts of a stack are the leaves of a binary tree. A leaf is an expert's weighted output, or zero if the row has
not chosen that expert. Leaves and sums are rounded to `--dtype`. Every subtree is the tree of its own range of experts,
so a rank that holds only that range gets the same sum for it.
"""


def odd_part(size: int) -> int:
    """Returns how many experts are left in a subtree that cannot be halved again."""
    return size // (size & -size)


def children(experts: range) -> tuple[range, range]:
    """Halves an even range. An odd one is split after the largest power of two, as in 7 = 4 + 3."""
    size = len(experts)
    num_left = 1 << (size.bit_length() - 1) if size % 2 else size // 2
    return experts[:num_left], experts[num_left:]
