from pathlib import Path

import pytest

from verify.hardware import recording


@pytest.fixture(scope="session")
def h200():
    """What an H200 gave with Triton 3.6.0, by the name of the case."""
    return {entry.case.name: entry for entry in recording.load(Path(__file__).with_name("h200.xz")).entries}
