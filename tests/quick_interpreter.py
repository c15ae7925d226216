"""Import this to make Triton's interpreter faster. It changes no arithmetic.

The interpreter searches the whole language for functions to replace at every launch, and again at every call of a
helper, which is most of its time. For a helper, once is enough.
"""

from triton.runtime.interpreter import InterpretedFunction

_searching, _seen = InterpretedFunction.__call__, set()


def _call(self, *args, **kwargs):
    if self.fn in _seen:
        return self.rewrite()(*args, **kwargs)
    _seen.add(self.fn)
    return _searching(self, *args, **kwargs)


InterpretedFunction.__call__ = _call
