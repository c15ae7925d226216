"""Works out which hidden state each page keeps as its carry, for the MTP layer to go on from."""

import torch
from torch import Tensor

from kvbaton.engine.runner.device import SampledTokens
from kvbaton.engine.runner.sequences import SequenceStep

_NO_PAGE = -1


def carry_pages(
    parts: list[SequenceStep],
    samples: list[int],
    sampled: SampledTokens,
    page_size: int,
) -> Tensor:
    """Returns, for each row of a batch, the page whose carry its hidden state becomes, or -1.

    A page's carry belongs to its last committed token. Which token that is depends on how many
    drafts were right. The host does not know that yet, so the device works it out. With 4 tokens a
    page, a pending token at position 6 and the drafts x, y, z:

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
    pages, pages_if_last = _pages_of_rows(parts, page_size)
    if not any(part.drafts for part in parts):  # then every row is committed
        return torch.as_tensor(sampled.array(pages_if_last))

    # A row with no draft after it must reject nothing, so it gets 0 in both of the first two columns.
    row_samples: list[int] = []
    next_drafts: list[int] = []
    first_rows: list[int] = []
    first_sample = 0
    for part in parts:
        num_drafts = len(part.drafts)
        zeros = [0] * (part.stop - part.start)
        first_rows += [len(first_rows)] * (num_drafts + len(zeros))
        next_drafts += part.drafts + zeros
        row_samples += samples[first_sample : first_sample + num_drafts] + zeros
        if part.samples:
            first_sample += num_drafts + 1
    columns = sampled.array([row_samples, next_drafts, first_rows, pages, pages_if_last])
    sampled.resolve(columns.reshape(-1), count=2 * len(pages))
    return torch.as_tensor(_choose_carries(*columns))


def _pages_of_rows(parts: list[SequenceStep], page_size: int) -> tuple[list[int], list[int]]:
    """Returns each row's page, and the same with -1 for all but a sequence's last row in each page."""
    pages: list[int] = []
    pages_if_last: list[int] = []
    for part in parts:
        position = part.start
        stop = part.stop + len(part.drafts)
        while position < stop:
            index = position // page_size
            page = part.seq.pages[index]
            num_rows = min(stop, (index + 1) * page_size) - position
            pages += [page] * num_rows
            pages_if_last += [_NO_PAGE] * num_rows
            pages_if_last[-1] = page
            position += num_rows
    return pages, pages_if_last


def _choose_carries(
    samples: Tensor,
    next_drafts: Tensor,
    first_rows: Tensor,
    pages: Tensor,
    pages_if_last: Tensor,
) -> Tensor:
    """Takes tensors or numpy arrays, and so uses only the operators that both have."""
    rejects = samples != next_drafts
    rejections_before = rejects.cumsum(0) - 1 * rejects
    is_committed = rejections_before == rejections_before[first_rows]
    is_carry = is_committed & (rejects | (pages_if_last == pages))
    return (pages + 1) * is_carry - 1  # the page where `is_carry`, and otherwise -1
