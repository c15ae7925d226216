from contextlib import nullcontext

import pytest
import torch

from tests.kernels.backends import FLOAT32_BACKENDS, open_backend


@pytest.fixture(params=FLOAT32_BACKENDS)
def backend(request):
    """The test's tensors are made on the backend's device."""
    opened = open_backend(*request.param.split("-"))
    device = opened.ops.device
    torch.manual_seed(0)
    with nullcontext() if device.type == "cpu" else device:
        yield opened
    if opened.name == "triton":
        assert not opened.ops.launch.counters(1).any(), "a kernel did not leave its counters at zero"
