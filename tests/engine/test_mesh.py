import pytest
import torch

from kvbaton.engine.distributed.mesh import RankUnreachableError, reaching_ranks


@pytest.mark.parametrize(
    ("raised", "reported"), [(RuntimeError, RankUnreachableError), (torch.OutOfMemoryError, torch.OutOfMemoryError)]
)
def test_only_a_failed_collective_is_blamed_on_another_rank(raised, reported):
    with pytest.raises(reported), reaching_ranks():
        raise raised("the cause")
