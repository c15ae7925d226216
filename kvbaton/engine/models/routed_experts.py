"""The experts that each token went to, for trainers that replay them. Imports no torch.

They are a page field, so they also arrive for tokens that come from a prefix hit or a hand-off.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvbaton.engine.cache.layout import PageField
from kvbaton.rounding import cdiv

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.cache.pool import ModelFields

_FIELD = "routed_experts"
ID_TYPE = np.dtype("<i2")  # the type of the ids that `read` returns


class RoutedExperts(NamedTuple):
    """Describes the page field, whose slot has `per_token` ids for each MoE layer in turn."""

    num_layers: int  # without the MTP layer
    layers: tuple[int, ...]  # the layers that have experts
    per_token: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_layers, self.per_token

    def page_field(self, page_size: int) -> PageField:
        # The field holds the bits of int32 ids: `ops.write` takes float32, and only copies it.
        return PageField(_FIELD, "float32", page_size, len(self.layers) * self.per_token)

    def columns_of(self, layer: int, fields: ModelFields) -> Tensor | None:
        """Returns the part of the field that a layer writes, or None if pages do not keep it."""
        if _FIELD not in fields or layer not in self.layers:
            return None
        first = self.layers.index(layer) * self.per_token
        return fields[_FIELD][:, :, first : first + self.per_token]

    def first_columns(self, fields: ModelFields, width: int) -> Tensor:
        """Returns the part for the earlier pipeline stages' layers, which the last stage writes."""
        return fields[_FIELD][:, :, :width]

    def read(self, fields: ModelFields, pages: list[int], start: int, stop: int) -> bytes:
        """Returns `[stop - start, num_layers, per_token]` ids for those positions of a sequence.

        A dense layer's ids are zeros.
        """
        first_page, offset = divmod(start, fields.page_size)
        end_page = cdiv(stop, fields.page_size)
        slots = fields[_FIELD][pages[first_page:end_page]].flatten(0, 1)
        kept = slots[offset : offset + stop - start].cpu().numpy().view(np.int32)
        ids = np.zeros((stop - start, *self.shape), ID_TYPE)
        ids[:, self.layers] = kept.reshape(stop - start, len(self.layers), self.per_token)
        return ids.tobytes()
