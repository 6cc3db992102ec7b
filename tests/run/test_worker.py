from contextlib import closing
from dataclasses import replace

import pytest

from tests.run import toy
from verify.run.worker import MAX_CRASHES, Limits, Worker


@pytest.fixture
def worker():
    with closing(Worker(Limits(memory=300 * 2**20))) as worker:
        yield worker


def perform(worker, behaviour, **options):
    worker.limits = replace(worker.limits, timeout=0.3 if behaviour == "hang" else None)
    [unit] = toy.plan(device="cpu", seed=0, behaviours=[behaviour], **options)
    return worker.perform(unit, None)


@pytest.mark.parametrize(
    ("behaviour", "cause", "words"),
    [
        ("segfault", "crash", "Segmentation fault) in <lambda> at toy.py:"),
        ("exit", "crash", "exited with status 0"),
        ("killed", "crash", "out of memory"),
        ("hang", "hang", "no answer in 0.3 s"),
        ("hog", "memory", "more than 0.293 GB"),
        ("fault", "fault", "an illegal memory access"),
        ("raise", "error", "ZeroDivisionError: oops"),
        ("quit", "error", "SystemExit"),
    ],
)
def test_a_lost_unit_is_reported_with_its_input_and_the_next_one_runs(worker, behaviour, cause, words):
    lost = perform(worker, behaviour).unfinished
    assert (lost.name, lost.cause, lost.input) == (f"{behaviour}-0", cause, "example 1")
    assert words in lost.message
    assert perform(worker, "ok").kernels[0].examples == 3


def test_a_usage_error_is_shown_without_a_traceback(worker):
    assert perform(worker, "usage").unfinished.message == "a bad signature"


def test_one_process_serves_many_units(worker):
    for behaviour in ("ok", "raise", "ok"):
        perform(worker, behaviour)
    assert len({pid for _, pid in toy.started()}) == 1


@pytest.mark.parametrize("behaviour", ["segfault", "fault", "hog"])
def test_a_crash_costs_a_restartable_unit_one_example(worker, behaviour):
    [result] = perform(worker, behaviour, restartable=True).kernels
    assert (result.verdict, result.examples) == ("fail", 2)
    assert [finding.example for finding in result.findings] == ["example 1"]


def test_a_unit_that_keeps_crashing_is_asked_only_to_report(worker):
    [result] = perform(worker, "always", restartable=True).kernels
    assert (result.examples, len(result.findings)) == (0, MAX_CRASHES)


def test_a_hang_is_waited_out_only_once(worker):
    [result] = perform(worker, "hang", restartable=True).kernels
    assert (result.examples, len(result.findings)) == (0, 1)


def test_a_kill_from_outside_is_not_blamed_on_the_input(worker):
    [result] = perform(worker, "once", restartable=True).kernels
    assert (result.verdict, result.examples, len(toy.started())) == ("pass", 3, 2)
