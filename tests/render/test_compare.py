from dataclasses import replace

import pytest

from tests.render.samples import finding, function, kernel, run
from verify.render.compare import compare
from verify.results.kernels import Accuracy
from verify.results.run import Unfinished


def resampled(**changes):
    return function(**{"seed": 1, "worst_input": ["0x1p-1"], **changes})


def with_other_bits(searched=2.388, **changes):
    return resampled(max_ulp=searched, baseline=replace(function().baseline, results_sha256="other", **changes))


CASES = {
    "the same": (function(), function(), None),
    "a luckier sample": (function(), resampled(max_ulp=1e6), None),
    "a sample that meets a known deviation": (function(), resampled(verdict="known"), None),
    "a sample below the true maximum": (function(exhaustive=True), resampled(max_ulp=1.0), None),
    "a true maximum above the sample": (function(), resampled(max_ulp=9.0, exhaustive=True), None),
    "a sample above the true maximum": (function(exhaustive=True), resampled(max_ulp=2.5), "worse"),
    "a true maximum below the sample": (function(), resampled(max_ulp=2.0, exhaustive=True), "better"),
    "two true maxima": (function(exhaustive=True), resampled(max_ulp=2.41, exhaustive=True), "worse"),
    "another error at one input": (function(), function(max_ulp=3.0), "worse"),
    "a larger error on the same inputs": (function(), with_other_bits(3.5, max_ulp=3.0), "worse"),
    "a larger error that the search does not bear out": (function(), with_other_bits(max_ulp=2.3), "changed"),
    "a few more out of bounds": (function(), with_other_bits(wrong=2), "changed"),
    "a smaller error on the same inputs": (function(), with_other_bits(1.2, max_ulp=1.0), "better"),
    "newly flushed subnormals": (function(), with_other_bits(flushed=50), "worse"),
    "other bits, as accurate": (function(), with_other_bits(max_ulp=2.05), "changed"),
    "baselines on other inputs": (function(), with_other_bits(inputs_sha256="other", max_ulp=3.0), None),
    "no baseline, near": (function(baseline=None), resampled(baseline=None, max_ulp=3.0), None),
    "no baseline, far": (function(baseline=None), resampled(baseline=None, max_ulp=30.0), "worse"),
    "a function fails": (function(), resampled(verdict="fail"), "worse"),
    "a function is no longer checked": (function(), resampled(verdict="unchecked"), "worse"),
    "a kernel fails": (kernel(), kernel(verdict="fail", seed=1), "worse"),
    "a kernel is mended": (kernel(verdict="fail"), kernel(), "better"),
    "a failure goes unchecked": (kernel(verdict="fail"), kernel(verdict="unchecked"), "changed"),
    "other examples, other error": (kernel(), kernel(seed=1, accuracy=[Accuracy("float32", 90.0)]), None),
    "the same examples, other error": (kernel(), kernel(accuracy=[Accuracy("float32", 90.0)]), "worse"),
    "other examples, a warning": (kernel(), kernel(seed=1, findings=[finding("special-value", "warn")]), None),
    "tf32 appears": (kernel(), kernel(seed=1, findings=[finding("tf32", "warn")]), "worse"),
    "a kernel is lost": (kernel(), Unfinished("softmax", "crash", "it died"), "worse"),
}


@pytest.mark.parametrize(("old", "new", "direction"), CASES.values(), ids=CASES)
def test_a_change_needs_evidence_that_sampling_cannot_give(old, new, direction):
    comparison = compare(run(old), run(new))
    assert [change.direction for change in comparison.changes] == [direction] * bool(direction)
    assert comparison.regressed == (direction == "worse")


def test_results_in_one_run_only_are_listed_and_a_new_failure_is_a_regression():
    comparison = compare(run(kernel("gone")), run(kernel("fine"), kernel("broken", "fail")))
    listed = [(change.direction, change.subject) for change in comparison.changes]
    assert listed == [("worse", "broken"), ("added", "fine"), ("removed", "gone")]


def test_results_with_one_name_are_all_compared():
    assert compare(run(kernel(), kernel()), run(kernel(verdict="fail"), kernel())).regressed
