"""Import this to make Triton's interpreter faster, and its products independent of a row's place in a tile.

The interpreter searches the whole language for functions to replace at every launch, and again at every call of a
helper. For a helper, once is enough. It also repeats each integer operation in 64 bits, for a check that is off.

It multiplies with BLAS, whose AVX2 kernels round a row by where it stands. Tensor cores do not, and nor does einsum.
"""

from dataclasses import replace

import numpy as np
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

_searching, _seen = InterpretedFunction.__call__, set()


def _call(self, *args, **kwargs):
    if self.fn in _seen:
        return self.rewrite()(*args, **kwargs)
    _seen.add(self.fn)
    return _searching(self, *args, **kwargs)


def _dot(a, b, total, *_):
    assert a.data.dtype == b.data.dtype == np.float32, "interpreted kernels widen their operands"
    return TensorHandle(np.einsum("ik,kj->ij", a.data, b.data) + total.data, total.dtype.scalar)


InterpretedFunction.__call__ = _call
interpreter_builder.create_dot = _dot
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
