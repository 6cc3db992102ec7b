"""Observations in, result out, as a pure function: findings by symptom, coverage, accuracy and notes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from verify.fuzz.model.kinds import (
    DIGEST,
    INCOMING,
    KEEP,
    LISTED_DTYPES,
    NO_GRADIENT,
    ONLY_INFERRED,
    REFUSED_WHEN,
    Covered,
    Kind,
    Severity,
)
from verify.fuzz.model.observations import (
    Ending,
    Observation,
    Outline,
    Seen,
    Source,
    Standing,
    Traits,
    largest,
)
from verify.fuzz.schedule.causes import as_waived, causes_of, is_regression_test
from verify.fuzz.schedule.omissions import counts, omissions_of, wide_share
from verify.fuzz.schedule.search import unreached, unreached_launches
from verify.results.codec import decode
from verify.results.kernels import Accuracy, Coverage, Digest, Finding, KernelResult, Limit
from verify.results.verdicts import result_of

_MOST_NOTES = 12
_MOST_DIGESTS = 200


def conclude(
    outline: Outline,
    observations: list[Observation],
    diagnoses: Mapping[str, Observation],
    ending: Ending,
    studies: Sequence[Observation] = (),
) -> KernelResult:
    """`studies` are of the function's refusals."""
    seen = [each for each in observations if not is_regression_test(outline, each)]
    examples = [each for each in seen if each.standing is not Standing.REFUSED and not each.ticket.again]
    coverage = coverage_of(examples, seen)
    coverage.unreached = list(dict.fromkeys(str(statement.line) for statement in unreached(outline, seen)))
    causes = causes_of(outline, observations, diagnoses)
    findings = [cause.shown(outline.declared) for cause in causes]
    known = {symptom for each in observations for symptom in each.findings}
    findings += [
        as_waived(outline, x) for at, x in _refused_though_listed(studies, examples).items() if at not in known
    ]
    findings = [replace(each, own_call=_beside_the_own_call(outline, each, seen)) for each in findings]
    failing = {each.location for each in findings if each.kind == Kind.EXCEPTION and each.severity == Severity.FAIL}
    missed = () if ending is Ending.FIRST_FAILURE else unreached_launches(outline, seen)  # nothing sought them yet
    return result_of(
        outline.name,
        [*findings, *missed],
        omissions_of(outline, observations, seen, examples, coverage, ending),
        examples=len(examples),
        file=outline.file,
        device=outline.device,
        seed=outline.seed,
        signature=outline.signature,
        accuracy=accuracy_of(examples, outline.dtypes),
        coverage=coverage,
        wide_share=wide_share(examples),
        audited=sum(each.audited for each in seen),
        limits=[each for each in limits_of([*studies, *seen]) if each.location not in failing - {""}],
        contract=_contract(outline, seen, findings, [name for x in causes if x.views for name in x.views.names]),
        notes=notes_of(outline, [*seen, *diagnoses.values()]),
        target=outline.target,
        atomics=any(each.atomics for each in seen),
        digests=_digests(outline, seen),
    )


def _digests(outline: Outline, seen: Seen) -> list[Digest]:
    """The search, the rounds of configs and the dear checks all follow the code, so their examples are left out."""
    fixed = (each for each in seen if each.ticket.source in (outline.source, Source.SIZES) and DIGEST in each.facts)
    plain = (each for each in fixed if each.ticket.number < _MOST_DIGESTS and not each.ticket.variation)
    return list({each.facts[DIGEST]["inputs"]: decode(Digest, each.facts[DIGEST]) for each in plain}.values())


def _refused_though_listed(studies: Sequence[Observation], examples: Seen) -> dict[str, Finding]:
    ran = {each.traits.dtype for each in examples if each.traits and each.standing is not Standing.UNJUDGED}
    standing = (each for each in reversed(studies) if not (each.traits and each.traits.dtype in ran))
    return {symptom: finding for each in standing for symptom, finding in each.findings.items()}


def limits_of(seen: Seen) -> list[Limit]:
    """One for each line that refuses, since its message may hold the sizes of an example."""
    limits: dict[str, Limit] = {}
    for limit in (limit for each in seen for limit in each.limits):
        limits.setdefault(limit.location or limit.message, limit)
    for line, limit in limits.items():
        when = dict.fromkeys(x for each in seen for x in each.facts.get(REFUSED_WHEN, {}).get(line, ()))
        limits[line] = replace(limit, message=f"when {' or '.join(when)}, {limit.message}") if when else limit
    return list(limits.values())


def _beside_the_own_call(outline: Outline, finding: Finding, seen: Seen) -> str:
    """The finding comes with what sets its example apart."""
    if not (own := [each for each in seen if each.own]):
        return ""
    # Some checks go on from the call to other values, and their findings say so.
    kinds = {x.kind for each in own for x in each.failures(outline.waive) if not x.own_call}
    judged = all(each.standing is not Standing.UNJUDGED and not each.doubts for each in own if not each.ticket.again)
    fate = "fails too" if finding.kind in kinds else "fails in another way" if kinds else "passed"
    fate = fate if kinds or judged else "could not be judged"
    return f"your own call {fate}" + f"; here {finding.own_call}" * bool(finding.own_call)


def _contract(outline: Outline, seen: Seen, findings: list[Finding], misread: list[str]) -> str:
    """A signature covers what was only explored, so what warned for that reason alone is waived.

    The layouts of the `misread` tensors stay, since only some of their views are turned down, and others go wrong.
    """
    layouts = {name: each for name, each in outline.narrowing.layouts.items() if name not in misread}
    incoming = [] if INCOMING in misread else outline.narrowing.incoming
    terms = replace(outline.narrowing, layouts=layouts, incoming=incoming).applied_to(outline.terms)
    spared = dict.fromkeys(name for each in seen for name in each.facts.get(KEEP, ()))
    terms.dtypes = terms.dtypes or outline.dtypes * (LISTED_DTYPES in spared)
    # Without a signature, to keep the shapes would end all their variation.
    left_out = [LISTED_DTYPES, *["shapes"] * (not terms.signature)]
    terms.keep = list(dict.fromkeys([*terms.keep, *(name for name in spared if name not in left_out)]))
    failing = {each.kind for each in findings if each.severity == Severity.FAIL}
    symptoms = [*findings, *(x for each in seen for x in each.findings.values())]  # a joined finding shows only one
    for kind, why in ONLY_INFERRED.items():
        if kind not in failing and any(why in each.message for each in symptoms):
            terms.waive[str(kind)] = why
    if Kind.LAUNCH_REFUSED in {each.kind for each in findings} - failing:  # often by a product, which no Dim bounds
        terms.waive.setdefault(str(Kind.LAUNCH_REFUSED), "sizes far past the example call fail loudly")
    forward_only = not outline.narrowing.gradients or (_never_gives_gradients(seen) and Kind.GRADIENT not in failing)
    return ",\n".join(filter(None, [terms.text(), "gradients=False" * forward_only]))


def _never_gives_gradients(seen: Seen) -> bool:
    lacks = any(NO_GRADIENT in each.limits for each in seen)
    return lacks and not any(Covered.GRADIENTS in each.covered for each in seen)


def coverage_of(examples: list[Observation], seen: list[Observation]) -> Coverage:
    """Only examples that count are listed: those that failed, and those that a Triton kernel got right."""
    counted = [(each, each.traits) for each in examples if each.traits and counts(each)]
    computed = {traits.dtype for each, traits in counted if each.standing is not Standing.EMPTY}
    counted = [(each, traits) for each, traits in counted if traits.dtype in computed]
    fallbacks = [
        each.traits for each in examples if each.traits and each.standing is Standing.FALLBACK and not each.launched
    ]
    usual = {name for each in examples for name in each.covered}  # a repeat adds only what a dear check tested
    repeats = [set(each.covered) - usual for each in seen if each.ticket.again]
    coverage = Coverage(
        dtypes=_counted([traits.dtype] for _, traits in counted),
        shapes=_counted(traits.shapes for _, traits in counted),
        layouts=_counted(_layouts(traits, Covered.GRADIENTS in each.covered) for each, traits in counted),
        values=_counted(traits.values.values() for _, traits in counted),
        checks=_counted(map(str, names) for names in (*(each.covered for each, _ in counted), *repeats)),
        fallbacks=_counted([traits.dtype, *traits.shapes, *traits.layouts.values()] for traits in fallbacks),
    )
    for each, traits in counted:
        for name, size in traits.sizes.items():
            low, high = coverage.sizes.get(name, (size, size))
            coverage.sizes[name] = [min(low, size), max(high, size)]
        for kernel, config in each.chosen.items():
            coverage.configs[kernel] = sorted({*coverage.configs.get(kernel, ()), config})
    return coverage


def _layouts(traits: Traits, backward: bool) -> list[str]:
    return [*traits.layouts.values(), *[f"{traits.incoming} gradient"] * backward]


def _counted(groups: Iterable[Iterable[str]]) -> dict[str, int]:
    return dict(sorted(Counter(name for names in groups for name in set(names)).items()))


def accuracy_of(examples: list[Observation], dtypes: list[str]) -> list[Accuracy]:
    found: dict[str, Accuracy] = {}
    for each in examples:
        if each.traits and each.errors and each.standing is Standing.COUNTED:
            accuracy = found.setdefault(each.traits.dtype, Accuracy(each.traits.dtype))
            accuracy.max_ulp = largest([accuracy.max_ulp, each.errors.kernel])
            accuracy.torch_max_ulp = largest([accuracy.torch_max_ulp, each.errors.torch])
            for name, error in each.errors.baselines.items():
                accuracy.baselines[name] = largest([accuracy.baselines.get(name), error])
    return [found[dtype] for dtype in dict.fromkeys([*dtypes, *found]) if dtype in found]


def notes_of(outline: Outline, seen: list[Observation]) -> list[str]:
    from_examples = list(dict.fromkeys(note for each in seen for note in each.notes))
    more = [f"{len(from_examples) - _MOST_NOTES} more notes are left out"] * (len(from_examples) > _MOST_NOTES)
    return [*from_examples[:_MOST_NOTES], *more, *_granted(outline, seen)]


def _granted(outline: Outline, seen: list[Observation]) -> Iterator[str]:
    met = [each.facts["granted"] for each in seen if "granted" in each.facts]
    unasked = {line: what for each in met for line, what in each["unasked"].items()}
    for what in sorted(set(unasked.values())):
        lines = sorted(line for line in unasked if unasked[line] == what)
        yield f"a customary rounding was granted ({what}), and the rest judged without it: {', '.join(lines)}"
    for key, reason in outline.grant.items() if met else ():
        lines = sorted({line for each in met for line, found in each["by the user"].items() if found == key})
        yield (
            f"the rounding at {', '.join(lines)} was granted: {reason}"
            if lines
            else f"the grant {key!r} matches no line that rounds; has the line moved?"
        )
