"""A pipeline stage's layers as a CUDA graph. Activations come and go through tensors that stay put."""

from torch import Tensor

from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.engine.models.family import Activations, Model
from kvbaton.engine.runner.batch import Batch, BatchRunner, SequenceRows


class RecordedStage:
    """Those tensors take their types and widths from the first activations, so a step must run before `record_all`."""

    def __init__(self, model: Model, batch_runner: BatchRunner, stage: Stage) -> None:
        self._model = model
        self._batch_runner = batch_runner
        self._stage = stage
        self._kept: dict[str, Tensor] = {}  # by field of `Activations`

    def run(self, rows: list[SequenceRows], received: Activations | None) -> Activations:
        """For a batch that is recorded."""
        for name, tensor in received._asdict().items() if received else ():
            if tensor is not None:
                self._keep(name, tensor, self._batch_runner.num_recorded_rows(rows))
        hidden = self._batch_runner.run(self.forward, rows)
        if self._stage.is_last:
            return Activations(hidden)
        selected = self._selected(len(hidden), self._batch_runner.recorded_context(rows))
        return Activations(hidden, None if selected is None else selected.clone())

    def forward(self, batch: Batch) -> Tensor:
        num_rows = len(batch.tokens)
        if self._stage.is_first:
            inputs = Activations(self._model.embed(batch))
        else:
            inputs = Activations(self._kept["hidden"][:num_rows], self._selected(num_rows, batch.rows.context))
        if self._stage.is_last:
            return self._model.forward(batch, inputs)
        hidden, selected, _ = self._model.forward_layers(inputs, batch)
        if selected is not None and selected is not inputs.selected:
            self._keep("selected", selected, num_rows)
        return hidden

    def _keep(self, name: str, tensor: Tensor, num_padded_rows: int) -> None:
        """Padding repeats the last row, as the batch's does, so that it selects only slots that exist."""
        if name not in self._kept:
            self._kept[name] = tensor.new_zeros(self._batch_runner.max_recorded_rows, tensor.shape[1])
        self._kept[name][: len(tensor)] = tensor
        if num_padded_rows > len(tensor):
            self._kept[name][len(tensor) : num_padded_rows] = tensor[-1]

    def _selected(self, num_rows: int, context: int) -> Tensor | None:
        """There is none while every position fits in one."""
        selected = self._kept.get("selected")
        return selected[:num_rows] if selected is not None and context > selected.shape[1] else None
