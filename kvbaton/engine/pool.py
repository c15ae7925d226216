"""The pool: one `[pages, page_bytes]` byte tensor, and the model's typed views of it."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.layout import Layout


class Pool:
    def __init__(self, layout: Layout, pages: int) -> None:
        # numpy asks the kernel for huge pages and touches none, so memory is taken only as the pool fills.
        raw = np.zeros(pages * layout.page_bytes + 64, np.uint8)
        self.memory = raw[-raw.ctypes.data % 64 :][: pages * layout.page_bytes].reshape(pages, layout.page_bytes)
        self.data = torch.from_numpy(self.memory)
        self.fields: dict[str, Tensor] = {}
        for field, offset in layout.offsets.items():
            typed = self.data[:, offset : offset + field.size].view(getattr(torch, field.dtype))
            self.fields[field.name] = typed.unflatten(1, (field.slots, field.width))
