"""Clusters, barriers, timers, descriptor edges, stores that meet and uncommon instructions give Hopper's bits."""

from pathlib import Path

import pytest

from verify.hardware import recording
from verify.hardware.compare import with_recording
from verify.hardware.instructions import uncommon_cases
from verify.hardware.synchronisation import synchronisation_cases

CASES = [*synchronisation_cases(), *uncommon_cases()]


@pytest.mark.parametrize("group", dict.fromkeys(case.group for case in CASES))
def test_recorded_cases(group):
    recorded = [x for file in ("edges.xz", "stores.xz") for x in recording.load(Path(__file__).with_name(file)).entries]
    entries = {entry.case.name: entry for entry in recorded if entry.case.group == group}
    cases = {case.name: case for case in CASES if case.group == group}
    assert {name: entry.case for name, entry in entries.items()} == cases, "a case has changed: record it again"
    comparisons = [with_recording(None, entry) for entry in entries.values()]
    assert {x.case.name: x.detail for x in comparisons if x.verdict != "identical"} == {}
