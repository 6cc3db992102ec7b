"""Choosing between the ways to compute a function, and what a first reader of the page could get wrong."""

import math
from dataclasses import replace

import pytest

from tests.render import samples
from tests.render.test_reader import UNREADABLE, deviating, long_run, opened, shown
from verify.render import choosing
from verify.results.functions import AgainstBound, FunctionResult, Ranges, SpecialValues
from verify.results.kernels import Accuracy, Coverage, Limit
from verify.results.run import Unfinished

EDGES = [-128.0, -20.0, -16.0, 0.0, 128.0]
GROWING = "2 + floor(1.173|x|) ULP"


def exponentials(**changes):
    def way(name, errors, instructions, throughput, bound):
        figures = {"instructions": instructions, "throughput": throughput, "bound": bound, "exhaustive": True}
        ranges = Ranges(EDGES, errors, [1.0, 0.5, 0.75, 1.0])
        return samples.function(name, max_ulp=max(errors), ranges=ranges, **figures, **changes)

    return [
        way("libdevice.exp", [1.9, 1.8, 1.93, 1.9], 11, 2.72e12, "2 ULP"),
        way("tl.exp", [62.7, 14.8, 14.2, 63.8], 5, 3.45e12, GROWING),
    ]


def ways(page):
    rows = page.locator("#choose .case:visible")
    return rows.evaluate_all("all => all.map(row => [...row.cells].slice(0, 5).map(cell => cell.textContent))")


def test_the_page_gives_error_and_cost_in_a_range_and_a_link_keeps_it(show):
    page = show(samples.run(*exponentials(), samples.function()))
    page.fill("#choose [name=from]", "-20")
    page.fill("#choose [name=to]", "0")
    page.reload()
    assert ways(page) == [
        ["tl.exp", "14.8", "-20 to 0", "5", "3,450"],
        ["libdevice.exp", "1.93", "-20 to 0", "11", "2,720"],
        ["torch", "0.75", "-20 to 0", "-", "-"],
    ]
    for text, complaint in (("7", "ends before it starts"), ("ten", "as a number")):
        page.fill("#choose [name=from]", text)
        assert complaint in page.inner_text("#choose output") and ways(page)[0][1] == "-"


def test_the_page_and_the_command_agree_and_say_when_a_figure_covers_more(show):
    run = samples.run(*exponentials())
    page, [given] = show(run), choosing.choices(run).values()
    expected = {(-21, 0): ("62.7", "-128 to 0"), (3, 3): ("63.8", "0 to 128"), (200, 300): ("no ordinary input", "")}
    for ends in (*expected, (-math.inf, math.inf), (-math.inf, -17), (-16, -16)):
        for name, end in zip(("from", "to"), ends, strict=True):
            page.fill(f"#choose [name={name}]", str(end))
        assert ways(page) == [list(row[:5]) for row in choosing.table(given, *ends).rows]
    assert {ends: choosing.largest_within(given[0], *ends) for ends in expected} == expected


def test_a_file_of_an_earlier_release_is_answered_by_whole_binades():
    [[way, torch]] = choosing.choices(samples.run(samples.function())).values()
    assert choosing.largest_within(way, 0.1, 0.2) == ("≥1.25", "0.000976562 to 0.5")
    assert choosing.largest_within(torch, 0.1, 0.2) == ("≥0.75", "all inputs")


def test_only_ways_to_compute_the_same_value_stand_together():
    names = "op.div tl.fdiv tl.div_rn libdevice.fast_dividef libdevice.div_rz libdevice.exp2 my.py:div"
    assert [choosing.computed_by(name) for name in names.split()] == [*["div"] * 4, "div_rz", "exp2", "my.py:div"]


@pytest.mark.parametrize(("ulp", "remarks"), [(0.5000003, ""), (8388563, "flushes subnormals to zero")])
def test_a_way_that_loses_only_the_smallest_subnormal_is_not_said_to_flush(ulp, remarks):
    zero = replace(samples.function().worst[0], result="0x0p+0", ulp=ulp)
    [[way, _]] = choosing.choices(
        samples.run(samples.function(specials=[SpecialValues("flushed", 1, 0, None, [zero])]))
    ).values()
    assert way.remarks == remarks


def test_several_cards_an_unchecked_way_and_an_interrupted_run(show):
    lost = FunctionResult("libdevice.fast_expf", ["float32"], "unchecked", message="not modelled", target="sm_80")
    stopped = [Unfinished(f"libdevice.f{index}(float32)", "interrupted", "") for index in range(9)]
    run = samples.run(*exponentials(), *exponentials(target="sm_80"), lost, *stopped)
    page = show(run, "#?choose.function=exp(float32) on sm_80&choose.from=-20&choose.to=0")
    assert page.locator("#choose option").all_inner_texts() == [f"exp(float32) on sm_{x}" for x in (80, 90)]
    assert ways(page)[2] == ["libdevice.fast_expf", "not measured", "", "-", "-"]
    assert page.inner_text("h1").startswith("Not fully checked")
    assert all(words in page.inner_text("#findings") for words in ("9 units", "interrupted", "not modelled"))
    for width in (390, 800, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(UNREADABLE) == [], width


@pytest.mark.parametrize(
    ("bound", "words"),
    [
        (GROWING, "Up to 64 steps in all. The bound varies: 2 + floor(1.173|x|) steps"),
        ("9 ULP for |x| < 8, else 2.2e-06 absolute", "The bound varies"),
        ("6 ULP, none on [-10.001, -2.264]", "The bound covers only some inputs"),
        ("2 ULP for |y| >= 2^-126", "The bound covers only some inputs"),
    ],
)
def test_a_row_says_that_its_bound_is_not_one_number(show, bound, words):
    assert words in show(samples.run(samples.function(bound=bound, max_steps=64))).inner_text(".row .bound")


def test_a_row_says_when_only_subnormals_break(show):
    far = {"against_bound": [AgainstBound("steps", 2e9, 0, samples.function().worst[0])], "max_steps": 0}
    regions = {"a": "0x1p-149 <= |x| <= 0x1.fffffcp-127", "b": "0 <= |x| <= 0x1p-40"}
    page = show(samples.run(*(replace(deviating(name, region=text), **far) for name, text in regions.items())))
    assert page.locator(".row .tag").all_inner_texts() == ["breach only at subnormals", "breach at special values"]
    assert "2e+09 steps, where it must be exact" in page.inner_text(".row .bound")


def test_kernel_figures_follow_the_dtype_filter_and_do_not_flatter_a_failure(show):
    def kernel(name, verdict, single, half):
        accuracy = [Accuracy("float32", single, 1.0), Accuracy("float16", half, 0.5)]
        return samples.kernel(name, verdict, accuracy=accuracy, coverage=Coverage({"float32": 1, "float16": 1}))

    page = show(samples.run(kernel("a", "fail", 0.0, 900.0), kernel("b", "pass", 3.5, 0.25)), "#?kernels.order=-4")
    errors = page.locator(".row [data-label='max ULP']")
    assert errors.all_inner_texts() == ["3.5", "see findings"]
    page.select_option("#kernels select", "float16")
    assert errors.all_inner_texts() == ["900", "0.25"]
    assert page.locator(".row [data-label=dtype]").all_inner_texts() == ["float16"] * 2


def test_nothing_hides_without_a_cue(show):
    kernels = [samples.kernel(f"k{index}", "fail", notes=[f"note {index}"]) for index in range(14)]
    page = show(samples.run(*kernels))
    page.set_viewport_size({"width": 390, "height": 700})
    assert page.locator(".more > summary").all_inner_texts() == ["4 more", "6 more"]
    page.click("#findings .more > summary")
    assert page.locator("#findings .pill:visible").count() == 14
    assert page.locator(".problems").evaluate_all("all => all.every(box => box.scrollHeight <= box.clientHeight + 1)")
    assert "from the folder in which the check ran" in page.inner_text("#findings")


def test_a_link_leads_to_its_list_or_says_what_is_missing(show):
    page = show(long_run(), "#?functions.text=f1")
    assert 0 <= page.locator("#functions input").bounding_box()["y"] < 720 and len(shown(page)) == 11
    assert not page.is_visible("#missing")
    page = show(long_run(), "#<b>sinc</b>")
    assert page.inner_text("#missing") == "This report has no result called <b>sinc</b>."
    assert 0 <= page.locator("#missing").bounding_box()["y"] < 720


def test_selecting_text_leaves_a_row_as_it_was(show):
    page = show(samples.run(samples.function()))
    cell = page.locator(".row .bound span")
    cell.dblclick()
    assert opened(page) == []
    page.evaluate("getSelection().empty()")
    box = cell.bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"], box["y"] + 8)
    page.mouse.up()
    assert "steps" in page.evaluate("String(getSelection())") and opened(page) == []


def test_the_words_that_a_run_uses_are_explained_and_a_contract_can_be_copied(show):
    found = replace(samples.finding(), condition="only when x has far rows and holds landmarks")
    stated = {"limits": [Limit("it refuses n > 4096", "ops.py:3")], "contract": 'dtypes=["float32"],\nkeep=["eps"]'}
    page = show(samples.run(samples.kernel("k", "fail", findings=[found], **stated)), "#k")
    terms = page.locator("#words dt").all_inner_texts()
    assert {"ordinary", "far rows (layouts)", "landmarks (values)"} <= {*terms} and "ramp (values)" not in terms
    assert page.inner_text(".columns .command code") == stated["contract"]
    assert "it refuses n > 4096 ops.py:3" in page.inner_text(".details")
