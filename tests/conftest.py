import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from verify.device import open_device

        if open_device("auto").kind != "cuda":
            pytest.skip("needs an NVIDIA GPU")
