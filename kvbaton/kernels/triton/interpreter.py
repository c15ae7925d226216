"""Makes Triton's interpreter faster, and its matmuls independent of a row's place in a tile.

The interpreter searches the whole language for functions to replace at every launch, and again at
every call of a helper. For a helper, once is enough. The interpreter also repeats each integer
operation in 64 bits, for a check that is off.

It multiplies with BLAS, whose AVX2 kernels round a row by where it stands. Tensor cores do not, and
nor does einsum.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from triton.runtime import interpreter  # type: ignore[import-untyped]


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    assert a.data.dtype == b.data.dtype == np.float32, "interpreted kernels widen their operands"
    return interpreter.TensorHandle(np.einsum("ik,kj->ij", a.data, b.data) + total.data, total.dtype.scalar)


def mend_interpreter() -> None:
    builder = interpreter.interpreter_builder
    searching = interpreter.InterpretedFunction.__call__
    seen = set()

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        if helper.fn in seen:
            return helper.rewrite()(*args, **kwargs)
        seen.add(helper.fn)
        return searching(helper, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    builder.create_dot = _dot
    builder.options = replace(builder.options, sanitize_overflow=False)
