"""The arguments of `Ops.delta_rule`, which is the recurrence of a KDA layer. Imports no torch.

A *span* is one sequence's rows in a pass. docs/design/recurrent-state.md explains why the state lags.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

TAPS = 4  # the filter sees a token and the three before it
LENGTH_EPS = 1e-6  # is added to the squared length of a query or a key


class DeltaInputs(NamedTuple):
    """What a layer's projections make of each token: either a pass's rows, or the rings that keep them.

    Position p is in slot `p % page_size % slots` of its page's ring.
    """

    qkvb: Tensor  # all the heads' queries, then their keys, then their values, and then a beta logit for each head
    forget: Tensor  # a forget logit for each key channel


class DeltaWeights(NamedTuple):
    filter: Tensor  # [TAPS, 3 * heads * head_dim]. The last tap is the token's own
    forget_bias: Tensor  # [heads * head_dim]
    rates: Tensor  # [heads]
    # With a bound, a channel's decay is exp(bound * sigmoid(rate * z)). With None, it is exp(-rate * softplus(z)).
    lower_bound: float | None


class DeltaPages(NamedTuple):
    """A layer's fields. The rings are float32 or bfloat16."""

    state: Tensor  # float32 [pages, 1, heads * head_dim * head_dim]: a head's matrix has a row for each key
    folded: Tensor  # int32 [pages, 1, heads]: how many of the page's tokens are in that head's state
    rings: DeltaInputs
    page_size: int

    @property
    def longest_lag(self) -> int:
        """Returns the most tokens that the rings can add to a state."""
        return self.rings.qkvb.shape[1] - (TAPS - 1)


class Spans(NamedTuple):
    """Each tensor has an int32 for each row of a pass."""

    first_rows: Tensor  # entry i is the first row of span i, or -1 past the last span
    starts: Tensor  # the first position of the row's span
    stops: Tensor  # one past its last position
    # The row's page gets the state of all the positions before this one. It is -1 in a row that is only padding.
    save_positions: Tensor
