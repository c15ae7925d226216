"""The forward pass of every family, and the order in which a model is loaded. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from kvbaton.engine.models.family import Activations
from kvbaton.engine.models.layers.mtp import MtpStateWriter

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.models.family import DraftStateWriter, ModelConfig
    from kvbaton.engine.models.layers.decoder import DecoderLayer, FinalNorm
    from kvbaton.engine.models.layers.dspark import Dspark
    from kvbaton.engine.models.layers.mtp import MtpDecoderLayer
    from kvbaton.engine.models.layers.vocabulary import Embedding, OutputHead
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.engine.runner.lookups import TokenLookup


class ModelBuilder(Protocol):
    """Loads the parts of a `CausalLM` from a family's tensors and page fields.

    It is asked only for the parts that this pipeline stage has.
    """

    def embedding(self) -> Embedding: ...

    def decoder_layer(self, number: int) -> DecoderLayer: ...

    def final_norm(self) -> FinalNorm: ...

    def output_head(self) -> OutputHead: ...

    def mtp_layer(self) -> MtpDecoderLayer:
        """Is called only if the config `has_mtp`."""


class CausalLM:
    """One pipeline stage of a decoder-only transformer. It implements `Model`."""

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightLoader,
        builder: ModelBuilder,
        load_dspark: Callable[[Embedding, OutputHead], Dspark] | None = None,
    ) -> None:
        stage = weights.stage
        self.ops = weights.ops
        self.lookups: Sequence[TokenLookup] = ()
        self._is_first_stage = stage.is_first
        # The head takes the most memory to pack, so it is loaded before anything else is held.
        if stage.is_last:
            self._final_norm = builder.final_norm()
            self._output_head = builder.output_head()
        if config.embeds_on(stage):
            self._embedding = builder.embedding()
        self.layers = {number: builder.decoder_layer(number) for number in weights.layers_with_progress()}

        self.mtp: MtpDecoderLayer | None = None
        self.draft_state: DraftStateWriter | None = None
        if stage.is_last and config.has_mtp:
            self.mtp = builder.mtp_layer()
            self.draft_state = MtpStateWriter(self.ops, self.mtp)
        self.dspark: Dspark | None = None
        if stage.is_last and load_dspark:
            self.dspark = load_dspark(self._embedding, self._output_head)

    def embed(self, batch: Batch) -> Tensor:
        return self._embedding(batch.tokens)  # [rows, hidden]

    def forward_layers(self, activations: Activations, batch: Batch) -> Activations:
        x = activations
        if self._is_first_stage:
            x = x.with_hidden(self.layers[0].attention_residual.start(x.hidden, batch))
        for layer in self.layers.values():
            x = layer(x, batch)  # [rows, hidden], or [rows, streams * hidden]
        return x

    def forward(self, batch: Batch, received: Activations | None = None) -> Tensor:
        inputs = received or Activations(self.embed(batch))
        outputs = self.forward_layers(inputs, batch)
        hidden = self._final_norm.final_hidden(outputs.hidden)
        if self.dspark:
            self.dspark.observe(outputs.taps, batch)
        if self.draft_state:
            embedded = self.embed(batch) if received else inputs.hidden
            self.draft_state.observe(embedded, hidden, batch)
        return hidden

    def run_idle_pass(self) -> None:
        for layer in self.layers.values():
            layer.mlp.run_idle_pass()

    def logits(self, hidden: Tensor, draft: bool = False) -> Tensor:
        final_norm = self.mtp.final_norm if draft and self.mtp else self._final_norm
        return self._output_head(final_norm.head_input(hidden), draft)  # [rows, vocabulary]
