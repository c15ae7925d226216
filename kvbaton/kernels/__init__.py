"""The kernels are one small set of ops (`ops.Ops`), which each backend implements once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvbaton.refusals import InputError

if TYPE_CHECKING:
    from kvbaton.kernels.ops import Ops


def load_backend(name: str, threads: int, device: str = "cpu", dtype: str = "float32") -> Ops:
    """Returns the backend of that name, which multiplies in `dtype`.

    The reference always uses float64, but with int8 it first rounds rows as the CPU backend does.
    """
    if name == "cpu":
        from kvbaton.kernels.cpu.backend import CpuOps

        return CpuOps(threads, dtype)
    if name == "triton":
        from kvbaton.kernels.triton.backend import TritonOps, open_launcher

        return TritonOps(open_launcher(device), dtype)
    if name == "reference":
        from kvbaton.kernels.reference import ReferenceOps

        return ReferenceOps(in_integers=dtype == "int8")
    raise InputError(f"unknown kernel backend {name!r}")
