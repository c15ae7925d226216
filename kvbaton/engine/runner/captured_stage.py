"""Runs a pipeline stage's layers as a CUDA graph."""

from typing import Any

from torch import Tensor

from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.engine.models.family import Activations, Model
from kvbaton.engine.runner.batch import Batch, BatchRows, BatchRunner

# A stage passes these on whatever the context. It may widen one, so what it sends has buffers of its own.
_PLAIN_FIELDS = [name for name in Activations._fields if name not in ("hidden", "selected", "experts")]


class CapturedStage:
    """Copies activations into and out of buffers that never move, as a graph needs.

    The buffers take their types and widths from the first activations that arrive. So one step
    must run, on any weights that share the buffers, before `run_idle` or `BatchRunner.capture_all`.
    """

    def __init__(self, model: Model, batch_runner: BatchRunner, stage: Stage, buffers: dict[str, Tensor]) -> None:
        self._model = model
        self._batch_runner = batch_runner
        self._stage = stage
        self._buffers = buffers  # by field of `Activations`
        self._outputs: dict[str, Tensor] = {}

    def run(self, rows: BatchRows, received: Activations | None) -> Activations:
        """Runs a batch that is small enough to be captured."""
        if received:
            num_padded_rows = self._batch_runner.num_padded_rows(rows)
            for name, tensor in received._asdict().items():
                if tensor is not None:
                    self._copy_to(self._buffers, name, tensor, num_padded_rows)
        hidden = self._batch_runner.run(self.forward, rows)
        if self._stage.is_last:
            return Activations(hidden)
        selected = self._selected(len(hidden), self._batch_runner.captured_context(rows))
        others = {name: buffer[: len(hidden)].clone() for name, buffer in self._outputs.items()}
        return Activations(hidden, selected=None if selected is None else selected.clone(), **others)

    def run_idle(self) -> None:
        self.clear()
        self._batch_runner.run_idle(self.forward, self._model.run_idle_pass)

    def clear(self) -> None:
        """Prepares for a pass of padding alone, which must not read what an earlier selection left unspecified."""
        for buffer in self._buffers.values():
            buffer.zero_()

    def forward(self, batch: Batch) -> Tensor:
        num_rows = len(batch.tokens)
        if self._stage.is_first:
            inputs = Activations(self._model.embed(batch))
        else:
            hidden = self._buffers["hidden"][:num_rows]
            others = {name: self._buffers[name][:num_rows] for name in _PLAIN_FIELDS if name in self._buffers}
            inputs = Activations(hidden, selected=self._selected(num_rows, batch.rows.context), **others)
        if self._stage.is_last:
            return self._model.forward(batch, inputs)
        outputs = self._model.forward_layers(inputs, batch)
        if outputs.selected is not None and outputs.selected is not inputs.selected:
            self._copy_to(self._buffers, "selected", outputs.selected, num_rows)
        for name in _PLAIN_FIELDS:
            if (tensor := getattr(outputs, name)) is not None:
                self._copy_to(self._outputs, name, tensor, num_rows)
        return outputs.hidden

    def _copy_to(self, buffers: dict[str, Tensor], name: str, tensor: Tensor, num_padded_rows: int) -> None:
        """Pads with the last row, as the batch does, so that padding selects only slots that exist."""
        if name not in buffers:
            buffers[name] = tensor.new_zeros(self._batch_runner.max_captured_rows, tensor.shape[1])
        buffer = buffers[name]
        buffer[: len(tensor)] = tensor
        if num_padded_rows > len(tensor):
            buffer[len(tensor) : num_padded_rows] = tensor[-1]

    def _selected(self, num_rows: int, context: int) -> Any:
        """Returns the indexer's selection, or None while the whole context fits in one selection."""
        selected = self._buffers.get("selected")
        if selected is None or context <= selected.shape[1]:
            return None
        return selected[:num_rows]
