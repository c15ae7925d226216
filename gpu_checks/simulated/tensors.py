"""Gives torch tensors that say they are on `cuda`, and turns each op on them into work for the card."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gpu_checks.simulated.card import Card, caller
from gpu_checks.simulated.memory import Allocation, poison
from gpu_checks.simulated.streams import DeviceFault

aten = torch.ops.aten
CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
_EMPTY_OPS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_INDEXING_OPS = (aten.index, aten.index_put, aten.index_put_)
_ACCESSORS = (Tensor.__getitem__, Tensor.__setitem__)


class DeviceTensor(Tensor):
    """Its values are in the tensor `host`, which only the card's streams may read or write."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    card: Card
    host: Tensor
    allocation: Allocation

    @staticmethod
    def __new__(cls: type["DeviceTensor"], card: Card, host: Tensor, allocation: Allocation) -> "DeviceTensor":
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=CUDA, **layout)
        tensor.card = card
        tensor.host = host
        tensor.allocation = allocation
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        card = on_device((args, kwargs))[0].card
        return _dispatch(card, op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({self.dtype}, {tuple(self.shape)})"

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.host.untyped_storage()

    def tolist(self) -> Any:
        self.card.wait("tolist")
        return self.host.tolist()

    def as_subclass(self, cls: Any) -> Any:
        return _on_device_class(cls)(self.card, self.host, self.allocation)


@cache
def _on_device_class(cls: type) -> type:
    return type(cls.__name__, (cls, DeviceTensor), {})


def on_device(values: Any) -> list[DeviceTensor]:
    return [value for value in tree_leaves(values) if isinstance(value, DeviceTensor)]


def allocations_of(values: Any) -> list[Allocation]:
    return [tensor.allocation for tensor in on_device(values)]


def hosts_of(values: Any) -> Any:
    return tree_map_only(DeviceTensor, lambda tensor: tensor.host, values)


def _allocate(card: Card, host: Tensor) -> DeviceTensor:
    return DeviceTensor(card, host, card.allocate(host))


def _copy(card: Card, target: Tensor, source: Tensor, non_blocking: bool) -> None:
    work = partial(hosts_of(target).copy_, hosts_of(source))
    uses = allocations_of([target, source])
    host_sides = [tensor for tensor in (target, source) if not isinstance(tensor, DeviceTensor)]
    if not host_sides:
        card.launch(work, uses)
    elif card.is_capturing:  # a replay would use host memory that has long been given to something else
        raise DeviceFault(f"a copy between the host and the device is captured, at {caller()}")
    elif target.numel():
        card.launch(work)
        if not (non_blocking and host_sides[0] in card.pinned):
            card.wait("blocking copy")


def _to_copy(card: Card, source: Tensor, to_device: bool, kwargs: dict[str, Any]) -> Tensor:
    memory_format = kwargs.get("memory_format") or torch.preserve_format
    target = torch.empty_like(hosts_of(source), dtype=kwargs.get("dtype"), memory_format=memory_format)
    non_blocking = kwargs.get("non_blocking", False)
    if to_device:
        target = _allocate(card, target)
    elif non_blocking:
        poison(card.pinned.pin(target))
    _copy(card, target, source, non_blocking)
    return target


def _check_devices(card: Card, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """torch takes a host scalar by value, and copies host indices over. It refuses any other host tensor."""
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    if all(isinstance(tensor, DeviceTensor) or not tensor.ndim for tensor in tensors):
        return
    if op.overloadpacket not in _INDEXING_OPS or not isinstance(args[0], DeviceTensor):
        raise DeviceFault(f"{op} is given tensors on both the host and the device, at {caller()}")
    card.wait("indices on the host")


def _needs_values(op: Any, args: Any) -> bool:
    """Tells whether the host gets a value from the op, or a shape that follows from values."""
    if op.overloadpacket in _INDEXING_OPS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _dispatch(card: Card, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = on_device((args, kwargs))
    to_device = kwargs["device"].type == "cuda" if kwargs.get("device") else bool(inputs)
    if not inputs and not to_device:
        return op(*args, **kwargs)
    if op is aten._to_copy.default:
        return _to_copy(card, args[0], to_device, kwargs)
    if op is aten.copy_.default:
        _copy(card, args[0], args[1], non_blocking=any(args[2:]))
        return args[0]
    if op.is_view or op is aten._unsafe_view.default:
        views = op(*hosts_of(args), **kwargs)
        return tree_map_only(Tensor, lambda view: DeviceTensor(card, view, inputs[0].allocation), views)
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"the simulated device lacks {op}")

    host_args, host_kwargs = hosts_of((args, kwargs))
    if to_device and "device" in kwargs:
        host_kwargs["device"] = CPU
    run = partial(op, *host_args, **host_kwargs)
    if op.overloadpacket in _EMPTY_OPS:
        return _allocate(card, run()) if to_device else run()
    _check_devices(card, op, args, kwargs)
    if op._schema.is_mutable:
        card.launch(run, allocations_of(inputs))
        return kwargs.get("out", args[0])
    if _needs_values(op, args):
        card.wait(op.overloadpacket.__name__)
        return tree_map_only(Tensor, partial(_with_values, card), run())
    return _launch_op(card, run, inputs) if inputs else _with_values(card, run())


def _with_values(card: Card, values: Tensor) -> DeviceTensor:
    result = _allocate(card, torch.empty_like(values))
    card.launch(partial(result.host.copy_, values))
    return result


def _launch_op(card: Card, run: partial[Any], inputs: list[DeviceTensor]) -> Any:
    """Finds the results' shapes by running the op on zeros, which is far quicker than the meta device."""
    args, kwargs = tree_map_only(Tensor, lambda x: torch.zeros_like(x) if x.ndim else x, (run.args, run.keywords))
    results = tree_map_only(Tensor, partial(_allocate, card), run.func(*args, **kwargs))
    targets = tree_leaves(hosts_of(results))

    def work() -> None:
        for target, values in zip(targets, tree_leaves(run()), strict=True):
            target.copy_(values)

    card.launch(work, allocations_of(inputs))
    return results


def _with_index(device: str | torch.device) -> torch.device:
    return CUDA if torch.device(device).type == "cuda" else torch.device(device)


class DeviceOpsMode(TorchDispatchMode):
    """Catches the ops that make a tensor on the device from none that is there."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(self._card, op, args, kwargs or {})


class HostDataMode(TorchFunctionMode):
    """Catches what torch does beneath any dispatch mode: it pins memory, and turns Python's lists into tensors."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card = card

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is Tensor.to:  # torch would ask the device guard for the index, and get the CPU's answer
            args, kwargs = tree_map_only((str, torch.device), _with_index, (args, kwargs))
        if function is Tensor.pin_memory:
            return self._card.pinned.pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._card.pinned.pin(function(*args, **kwargs))
        if function is torch.tensor or (function is torch.as_tensor and not isinstance(args[0], Tensor)):
            device = kwargs.pop("device", None) or torch.get_default_device()
            return function(*args, **kwargs, device=CPU).to(_with_index(device))
        if function in _ACCESSORS and isinstance(args[0], DeviceTensor):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            on_host = [torch.tensor(index, device=CPU) if isinstance(index, list) else index for index in indices]
            args = (args[0], tuple(on_host), *args[2:])
        return function(*args, **kwargs)
