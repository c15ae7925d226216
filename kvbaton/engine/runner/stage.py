"""Runs one rank's layers when the model is divided into several pipeline stages."""

import torch
from torch import Tensor

from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.pipeline import StageRing
from kvbaton.engine.models.family import Activations
from kvbaton.engine.runner.batch import BatchRows, rows_with_drafts
from kvbaton.engine.runner.ends import copy_prompt_ends
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.runner.weight_sets import WeightSet


class PipelineStage:
    """Takes a batch from the stage before, runs this stage's layers, and passes the batch on.

    A batch goes round the ring once. With three stages, these run at the same time:

        first stage    takes the drafts of step N, and runs its layers on step N
        middle stage   runs its layers on step N - 1
        last stage     drafts for step N, then runs its layers on step N - 2, and verifies that
    """

    def __init__(self, config: EngineConfig, ring: StageRing, pool: PagePool) -> None:
        self.ring = ring
        self._config = config
        self._pool = pool
        self._fields = pool.fields_of("target")

    def run_early_stage(self, weights: WeightSet, parts: list[SequenceStep]) -> None:
        if not parts:
            self.run_idle_stage(weights)
            return
        received = self.ring.receive(parts)
        rows = rows_with_drafts(parts)
        if weights.captured_stage and weights.batch_runner.num_padded_rows(rows):
            activations = weights.captured_stage.run(rows, received)
        else:
            activations = self._run_early_layers(weights, rows, received)
        copy_prompt_ends(self._pool, parts)  # before the leader can hear that this stage is done
        self.ring.send(parts, activations)

    def run_last_stage(
        self,
        weights: WeightSet,
        parts: list[SequenceStep],
        rows: BatchRows,
    ) -> Tensor:
        """Returns the final hidden states."""
        received = self.ring.receive(parts)
        assert received is not None
        if weights.captured_stage and weights.batch_runner.num_padded_rows(rows):
            return weights.captured_stage.run(rows, received).hidden
        batch = weights.batch_runner.lay_out(rows)
        if received.experts is not None:  # only the last stage has their page field
            routed_experts = self._config.model.routed_experts
            columns = routed_experts.first_columns(self._fields, received.experts.shape[1])
            weights.model.ops.write(columns, batch.slots, received.experts.view(columns.dtype))
        return weights.model.forward(batch, received)

    def run_idle_stage(self, weights: WeightSet) -> None:
        """Runs this stage's experts for the other data-parallel groups, when its own has no rows."""
        if weights.captured_stage:
            weights.captured_stage.run_idle()
        else:
            weights.model.run_idle_pass()

    def _run_early_layers(
        self,
        weights: WeightSet,
        rows: BatchRows,
        received: Activations | None,
    ) -> Activations:
        batch = weights.batch_runner.lay_out(rows)
        inputs = received or Activations(weights.model.embed(batch))
        if not self._config.options.enable_return_routed_experts:
            return weights.model.forward_layers(inputs, batch)
        experts = [] if inputs.experts is None else [inputs.experts]
        activations = weights.model.forward_layers(inputs, batch._replace(experts_to_pass_on=experts))
        return activations._replace(experts=torch.cat(experts, 1) if experts else None)
