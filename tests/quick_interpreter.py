"""Import this to make Triton's interpreter faster. It changes no arithmetic.

The interpreter searches the whole language for functions to replace at every launch, and again at every call of a
helper. For a helper, once is enough. It also repeats each integer operation in 64 bits, for a check that is off.
"""

from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

_searching, _seen = InterpretedFunction.__call__, set()


def _call(self, *args, **kwargs):
    if self.fn in _seen:
        return self.rewrite()(*args, **kwargs)
    _seen.add(self.fn)
    return _searching(self, *args, **kwargs)


InterpretedFunction.__call__ = _call
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
