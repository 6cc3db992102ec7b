import pytest

import verify


@pytest.fixture
def on_cpu():
    with verify.cpu_device():
        yield
