"""A run as JUnit XML. What was not checked is an error, since a CI server shows a skipped test as green."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from verify.render import words
from verify.render.text import one_line, printable
from verify.results.run import Run

_TAGS = {"fail": "failure", "unchecked": "error"}
_COUNTS = {"tests": ".//testcase", "failures": ".//failure", "errors": ".//error"}


def render_junit(run: Run) -> str:
    suites = {
        "functions": [
            _case(each.label, words.function_problems(each), words.FUNCTION_COLUMNS, words.function_row(each))
            for each in run.functions
        ],
        "kernels": [
            _case(each.name, words.kernel_problems(each), words.KERNEL_COLUMNS, words.kernel_row(each))
            for each in words.kernels(run)
        ],
        "unfinished": [_case(each.name, [words.unfinished_problem(each)]) for each in run.unfinished],
    }
    root = Element("testsuites", name="triton-verify", time=str(run.seconds or 0))
    for name, cases in suites.items():
        if cases:
            root.append(_suite(name, cases, run))
    for element in (root, *root):
        element.attrib.update({name: str(len(element.findall(path))) for name, path in _COUNTS.items()})
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(name: str, cases: list[Element], run: Run) -> Element:
    suite = Element("testsuite", name=name)
    properties = SubElement(suite, "properties")
    for key, value in run.environment.items():
        SubElement(properties, "property", name=one_line(key), value=one_line(value))
    for case in cases:
        case.set("classname", f"triton-verify.{name}")
    suite.extend(cases)
    return suite


def _case(name: str, found: Iterable[words.Problem], columns: Sequence[str] = (), row: Sequence[str] = ()) -> Element:
    case = Element("testcase", name=one_line(name))
    problems = list(found)
    for level, tag in _TAGS.items():
        if serious := [problem for problem in problems if problem.level == level]:
            first = serious[0]
            element = SubElement(case, tag, type=one_line(first.kind or level), message=one_line(first.message))
            element.text = printable("\n\n".join(map(str, serious)))
            break
    lines = [f"{column}: {cell}" for column, cell in zip(columns, row, strict=True) if cell]
    if lines := lines + [str(problem) for problem in problems if problem.level == "warn"]:
        SubElement(case, "system-out").text = printable("\n".join(lines))
    return case
