import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers of xdist take every core already


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from verify.device import open_device

        if open_device("auto").kind != "cuda":
            pytest.skip("needs an NVIDIA GPU")
