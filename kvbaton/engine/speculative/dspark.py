"""Drafts with the checkpoint's DSpark layers: one pass for all of a step's drafts."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.models.family import BlockWindows, DsparkLayers
from kvbaton.engine.runner.batch import Batch, BatchRows, ForwardPass
from kvbaton.engine.runner.columns import RowNumbers
from kvbaton.engine.runner.device import InputBuffer, upload
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.speculative.drafter import Drafter, DrafterTools, sample_drafts
from kvbaton.kernels.operands import Rows
from kvbaton.rounding import cdiv

# The first three columns have a value for each row of a block, and the others one for each block.
_NUM_COLUMNS = 6
_TOKENS, _POSITIONS, _ROW_NUMBERS, _LAST_STORED, _STARTS, _LAST_ENTRIES = range(_NUM_COLUMNS)


class BlockInputs:
    """Lays out the blocks of a pass in buffers that never move, so that the pass can be captured.

    A block's rows may lie past the sequence's pages, so they get no cache slots. If a captured pass
    has more blocks than were filled, the others are left over from earlier, and nothing reads their results.
    """

    def __init__(self, dspark: DsparkLayers, max_blocks: int, page_size: int, device: torch.device) -> None:
        self._block_size = dspark.block_size
        self._window_size = dspark.window_size
        self._page_size = page_size
        max_rows = max_blocks * dspark.block_size
        self._columns = InputBuffer(_NUM_COLUMNS, max_rows, device)
        columns = self._columns.host
        columns[_TOKENS] = dspark.noise_token_id
        columns[_ROW_NUMBERS] = np.arange(columns.shape[1])
        columns[_LAST_STORED] = page_size - 1
        columns[_STARTS] = page_size
        columns[_LAST_ENTRIES] = dspark.block_size - 1
        self._columns.upload(_NUM_COLUMNS, max_rows)
        self._table_width = 2 + cdiv(dspark.window_size - 1, page_size)
        self._tables = InputBuffer(max_blocks, self._table_width, device)
        self._tables.host[:, 0] = np.arange(max_blocks)
        self._tables.upload(max_blocks, 1)

    def fill(self, rows: BatchRows) -> None:
        """Takes each sequence's pending token. `BlockWindows` explains the tables."""
        page_size = self._page_size
        columns = self._columns.host
        num_blocks = len(rows.sequences)
        num_rows = num_blocks * self._block_size
        columns[_TOKENS, : num_rows : self._block_size] = rows.tokens
        columns[_POSITIONS, :num_rows] = np.add.outer(rows.starts, range(self._block_size)).ravel()
        for block, (seq, start) in enumerate(zip(rows.sequences, rows.starts, strict=True)):
            first_page = max(0, start - self._window_size) // page_size
            pages = seq.pages[first_page : cdiv(start, page_size)]
            self._tables.host[block, 1 : 1 + len(pages)] = pages
            columns[_STARTS, block] = start - (first_page - 1) * page_size
        columns[_LAST_STORED, :num_blocks] = columns[_STARTS, :num_blocks] - 1
        self._columns.upload(_NUM_COLUMNS, num_rows)
        self._tables.upload(num_blocks, self._table_width)

    def lay_out(self, num_blocks: int) -> tuple[Batch, BlockWindows]:
        """Returns the arguments of `DsparkLayers.forward`."""
        by_row = self._columns.tensor[:, : num_blocks * self._block_size]
        by_block = self._columns.tensor[:, :num_blocks]
        context = self._table_width * self._page_size
        window_rows = Rows(by_block[_LAST_STORED], by_block[_ROW_NUMBERS], self._tables.tensor, context)
        no_rows = by_row[_ROW_NUMBERS, :0]
        batch = Batch(
            tokens=by_row[_TOKENS],
            slots=no_rows,
            previous_rows=no_rows,
            carry_pages=no_rows,
            rows=window_rows._replace(positions=by_row[_POSITIONS], sequences=no_rows),
            columns={RowNumbers(): by_row[_ROW_NUMBERS]},
        )
        return batch, BlockWindows(window_rows, by_block[_STARTS], by_block[_LAST_ENTRIES])


class DsparkDrafter(Drafter):
    """Always runs the whole block that the layers were trained on, so a draft does not depend on the depth.

    Only the rows that will be verified go on to the output head.
    """

    def __init__(self, tools: DrafterTools) -> None:
        super().__init__(tools)
        assert tools.model.dspark is not None
        self._dspark = tools.model.dspark
        self._ops = tools.model.ops
        max_blocks = self._ops.padded_batch_size(tools.max_sequences) or tools.max_sequences
        self._inputs = BlockInputs(self._dspark, max_blocks, tools.page_size, self._ops.device)

    def draft(self, parts: list[SequenceStep]) -> list[list[int]]:
        block_size = self._dspark.block_size
        pending = BatchRows(
            sequences=[part.seq for part in parts],
            starts=[part.start for part in parts],
            stops=[part.stop for part in parts],
            tokens=[part.seq.tokens[-1] for part in parts],
        )
        self._inputs.fill(pending)
        hidden = self.tools.batch_runner.run(self._run_blocks, pending)  # [sequences, block_size, hidden]

        # The head takes every sequence's first row, then every second row, and so on.
        depths = range(min(parts[0].num_drafts, block_size))
        counts = [sum(part.num_drafts > depth for part in parts) for depth in depths]
        slots = [block * block_size + depth for depth in depths for block in range(counts[depth])]
        head_rows = self._ops.read(hidden, upload(slots, self._ops.device))
        logits_by_depth = self._dspark.logits(head_rows).split(counts)

        def logits_after(tokens: list[int], depth: int) -> Tensor:
            return self._dspark.add_markov_bias(logits_by_depth[depth], self.tools.sampler.sampled.tensor(tokens))

        return sample_drafts(parts, len(depths), logits_after, self.tools.sampler)

    def run_idle_passes(self, own_depth: int, deepest: int) -> None:
        if deepest and not own_depth:
            self.tools.batch_runner.run_idle(self._run_blocks, self._dspark.run_idle_pass)

    def forward_passes(self) -> dict[ForwardPass, int]:
        return {self._run_blocks: self.tools.max_sequences}

    def _run_blocks(self, pending: Batch) -> Tensor:
        """The batch has one row for each sequence, and only says how many blocks to run."""
        num_blocks = len(pending.tokens)
        batch, windows = self._inputs.lay_out(num_blocks)
        batch = batch._replace(captured_slots=pending.captured_slots)
        return self._dspark.forward(batch, windows).unflatten(0, (num_blocks, -1))
