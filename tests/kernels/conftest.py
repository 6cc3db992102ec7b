import pytest
import torch

from verify.device import open_device


@pytest.fixture
def device():
    """Where to put tensors, with kernels ready to run there: a GPU if there is one."""
    torch.manual_seed(0)
    opened = open_device("auto")
    with opened.activate():
        yield opened.torch_device
