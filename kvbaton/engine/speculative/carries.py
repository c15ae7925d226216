"""Which hidden state each page keeps as its carry, for the MTP layer to go on from."""

import torch
from torch import Tensor

from kvbaton.engine.runner.device import SampledTokens
from kvbaton.engine.scheduler.step import ScheduledSequence


def carry_pages(
    sequences: list[ScheduledSequence],
    drafts: list[list[int]],
    samples: list[int],
    sampled: SampledTokens,
    page_size: int,
) -> Tensor:
    """For each row of a step, the page whose carry its hidden state becomes, or -1.

    A page's carry belongs to its last committed token. Which that is depends on how many drafts were right, and the
    host does not know that yet, so the device works it out. With 4 tokens a page, a pending token at position 6 and
    the drafts x, y, z:

        position                 6    7  |  8    9
        page                     A    A  |  B    B
        the next draft           x    y     z    -
        the sample               x    y     q    r
        rejects that draft       no   no    yes  no
        committed                yes  yes   yes  no      no row before it has rejected a draft
        last row in its page     no   yes   no   yes
        result                   -1   A     B    -1      committed, and either of the other two

    Stop tokens are ignored: a page that goes past one never gets a key.
    """
    remaining_samples = iter(samples)
    rows: list[tuple[int, ...]] = []
    for seq, own_drafts in zip(sequences, drafts, strict=True):
        first_row = len(rows)
        last_position = seq.stop + len(own_drafts) - 1
        remaining_drafts = iter(own_drafts)
        for position in range(seq.start, last_position + 1):
            sample = next(remaining_samples) if seq.samples else 0
            next_draft = next(remaining_drafts, sample)  # a row with no draft after it rejects nothing
            last_in_page = position == last_position or (position + 1) % page_size == 0
            rows.append((sample, next_draft, first_row, last_in_page, seq.pages[position // page_size]))

    if not any(drafts):  # then every row is committed, and the host has the answer
        return torch.as_tensor(sampled.array([page if is_last else -1 for *_, is_last, page in rows]))

    # From here on the columns are tensors or numpy arrays, so only operators that both have are used.
    row_samples, next_drafts, first_rows, lasts_in_page, pages = sampled.array(list(zip(*rows, strict=True)))
    sampled.resolve(row_samples)
    sampled.resolve(next_drafts)
    rejects = row_samples != next_drafts
    rejections_before = rejects.cumsum(0) - 1 * rejects
    committed = rejections_before == rejections_before[first_rows]
    is_carry = committed & (rejects | (lasts_in_page > 0))
    return torch.as_tensor((pages + 1) * is_carry - 1)  # the page where `is_carry`, and otherwise -1
