"""Treats torch's meta device as a GPU's memory: each of its tensors takes a block of a modelled allocator."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_checks.allocator import CachingAllocator

META = torch.device("meta")
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
# Many meta kernels are slow Python, so each call's result is remembered by the layouts of its arguments.
_RESULT_LAYOUTS: dict[Any, _Layout] = {}


def _layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _layout(value)
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)


def _has_meta(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_meta
    return any(map(_has_meta, value)) if isinstance(value, list | tuple) else False


def _uploaded(value: Any) -> Any:
    """The engine leaves its small uploads on the host unless the device is CUDA, so they are not counted."""
    if isinstance(value, Tensor):
        return value.to(META)
    return type(value)(map(_uploaded, value)) if isinstance(value, list | tuple) else value


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class MetaMemory(TorchDispatchMode):
    """While this mode is on, it tells `allocator` of each meta tensor that is made, and later that it has died.

    A tensor that is copied to the host is all ones.
    """

    def __init__(self, allocator: CachingAllocator) -> None:
        super().__init__()
        self._allocator = allocator
        self._live_storages: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if not _has_meta(args):
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            return kwargs.get("out", args[0])
        elif kwargs.get("device", META) != META:
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        else:
            result = self._run(func, args, kwargs)
        for each in result if isinstance(result, list | tuple) else [result]:
            if _has_meta(each):
                self._track(each)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = (func, _describe(args), _describe(list(kwargs.items())))
        if call in _RESULT_LAYOUTS:
            shape, strides, dtype = _RESULT_LAYOUTS[call]
            return torch.empty_strided(shape, strides, dtype=dtype, device=META)
        result = func(*_uploaded(args), **kwargs)
        if isinstance(result, Tensor) and _storage_id(result) not in self._live_storages:
            _RESULT_LAYOUTS[call] = _layout(result)
        return result

    def _track(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        id = storage._cdata
        if id in self._live_storages:
            return
        self._live_storages.add(id)
        block = self._allocator.allocate(storage.nbytes()) if storage.nbytes() else None

        def free() -> None:
            self._live_storages.remove(id)
            if block:
                self._allocator.free(block)

        weakref.finalize(storage, free).atexit = False
