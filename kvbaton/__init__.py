"""A prefill/decode disaggregated inference server whose answers do not depend on the path a request takes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvbaton.llm.llm import LLM
    from kvbaton.llm.params import SamplingParams

__all__ = ["LLM", "SamplingParams"]
_MODULES = {"LLM": "kvbaton.llm.llm", "SamplingParams": "kvbaton.llm.params"}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, since every command imports this package and few need torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'kvbaton' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_MODULES[name]), name)
