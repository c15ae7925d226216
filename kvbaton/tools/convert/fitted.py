"""The file that holds what a conversion learns from data: an MTP layer, and the indexers' regressions."""

from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from kvbaton.refusals import InputError
from kvbaton.tools.convert.llama import Tensors, with_prefix
from kvbaton.tools.convert.saving import save_tensors

FORMAT = 1


@dataclass
class Fitted:
    mtp: Tensors = field(default_factory=dict)  # a Llama layer, with eh_proj and its three norms
    draft_vocab_size: int = 0
    regressions: Tensor | None = None  # [layers, heads + 1, width]. A conversion with no indexer makes none
    note: str = ""  # how it was made, and from what

    def save(self, path: Path) -> None:
        tensors = {f"mtp.{name}": tensor.contiguous() for name, tensor in self.mtp.items()}
        if self.regressions is not None:
            tensors["regressions"] = self.regressions
        metadata = {"kvbaton_fitted": str(FORMAT), "draft_vocab_size": str(self.draft_vocab_size), "note": self.note}
        save_tensors(tensors, path, metadata)

    @classmethod
    def load(cls, path: Path) -> "Fitted":
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        if metadata.get("kvbaton_fitted") != str(FORMAT):
            raise InputError(f"{path} is not a file of fitted tensors in format {FORMAT}")
        tensors = load_file(path)
        return cls(
            mtp=with_prefix(tensors, "mtp."),
            draft_vocab_size=int(metadata["draft_vocab_size"]),
            regressions=tensors.get("regressions"),
            note=metadata["note"],
        )
