"""The experts that each token went to, for trainers that replay them. Imports no torch.

They are a field of the page, so a prefix hit or a hand-off brings them along with the tokens that it spares.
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
ID_TYPE = np.dtype("<i2")  # of what `read` returns


class RoutedExperts(NamedTuple):
    num_layers: int  # without the MTP layer
    layers: tuple[int, ...]  # those that have experts
    per_token: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_layers, self.per_token

    def page_field(self, page_size: int) -> PageField:
        """It holds the bits of int32 ids, since the op that writes a page takes float32, and only copies it."""
        return PageField(_FIELD, "float32", page_size, len(self.layers) * self.per_token)

    def columns_of(self, layer: int, fields: ModelFields) -> Tensor | None:
        """Where that layer writes its experts, if they are kept."""
        if _FIELD not in fields or layer not in self.layers:
            return None
        first = self.layers.index(layer) * self.per_token
        return fields[_FIELD][:, :, first : first + self.per_token]

    def first_columns(self, fields: ModelFields, width: int) -> Tensor:
        """Those of the earlier pipeline stages' layers. The last stage has the field, and writes them too."""
        return fields[_FIELD][:, :, :width]

    def read(self, fields: ModelFields, pages: list[int], start: int, stop: int) -> bytes:
        """`[stop - start, num_layers, per_token]` for those positions of a sequence. A dense layer has zeros."""
        first_page, offset = divmod(start, fields.page_size)
        slots = fields[_FIELD][pages[first_page : cdiv(stop, fields.page_size)]].flatten(0, 1)
        kept = slots[offset : offset + stop - start].cpu().numpy().view(np.int32)
        ids = np.zeros((stop - start, *self.shape), ID_TYPE)
        ids[:, self.layers] = kept.reshape(stop - start, len(self.layers), self.per_token)
        return ids.tobytes()
