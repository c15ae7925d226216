"""Writes safetensors files as any other file is written."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kvbaton.paths import require_disk_space


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Saves a file whose mode follows the umask. safetensors alone would let only the owner read it."""
    num_bytes = sum(tensor.nbytes for tensor in tensors.values())
    require_disk_space(path.parent, num_bytes, f"writing {path.name}", "choose another folder")
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    path.chmod(mode)
