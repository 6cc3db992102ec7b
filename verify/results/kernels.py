"""What checking one kernel gives."""

from dataclasses import dataclass, field


@dataclass
class Finding:
    """One cause of failure, shown on the smallest example that was found for it."""

    kind: str  # such as "inaccurate" or "out-of-bounds"
    severity: str  # "fail" or "warn"
    message: str  # what is wrong and where: got against exact against budget
    example: str = ""  # the shrunk inputs, one operand a line
    condition: str = ""  # what the failing examples share: "only when n is not a multiple of 32"
    location: str = ""  # "file:line" in the kernel, where known
    count: int = 1  # examples that showed it
    waived: str = ""  # the user's reason, if this kind is waived; the severity is then "warn"
    case: str = ""  # path of the saved case
    script: str = ""  # path of the standalone script
    replay: str = ""  # the shell command that replays the case
    cause: str = ""  # of a numerical finding: "formula", "rounding", or empty where it was not found
    source: str = ""  # the text of the line at `location`
    advice: str = ""  # what the line does to the result, and how to mend or grant it
    targets: list[str] = field(default_factory=list)  # the cards on which it occurs, if several were checked
    own_call: str = ""  # whether the user's example call passed, and how this example differs from it
    minor: bool = False  # a warning on which its reader could not act; the terminal shows it with --verbose


@dataclass(frozen=True)
class Omission:
    """Something that was not checked. `verify.results.verdicts` has the table of codes."""

    code: str
    message: str
    blocks: bool  # it rules out a pass


@dataclass(frozen=True)
class Limit:
    """Something that the function refuses or does not offer."""

    message: str
    location: str = ""  # "file:line" of the refusal, where there is one


@dataclass
class Accuracy:
    """Largest errors in one dtype, in ULP of the output, on examples with ordinary values. None: not measured."""

    dtype: str
    max_ulp: float | None = None
    torch_max_ulp: float | None = None  # the reference itself, run by torch on the CPU
    baselines: dict[str, float | None] = field(default_factory=dict)  # other implementations, by the user's name


@dataclass
class Coverage:
    """How many judged examples fell in each class. A class that was never reached is absent."""

    dtypes: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, int] = field(default_factory=dict)  # "empty", "one", "prime", "past a block", ...
    layouts: dict[str, int] = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)
    checks: dict[str, int] = field(default_factory=dict)  # "values", "gradients", "autotune configs", ...
    sizes: dict[str, list[int]] = field(default_factory=dict)  # dimension name: [smallest, largest]
    unreached: list[str] = field(default_factory=list)  # "file:line" in the wrapper and its kernels that never ran
    fallbacks: dict[str, int] = field(default_factory=dict)  # classes of the examples that torch computed alone
    configs: dict[str, list[str]] = field(default_factory=dict)  # the autotune configs that ran, by Triton kernel


@dataclass
class Digest:
    """The bits that one example gave. Two are comparable if their `inputs` agree."""

    dtype: str
    example: str  # in words
    inputs: str
    outputs: str
    gradients: str = ""  # empty if there was no backward pass
    outputs_ulp: float | None = None  # the largest errors, if the values are ordinary
    gradients_ulp: float | None = None
    atomics: bool = False  # on floats
    exchanges: bool = False  # atomics whose order of arrival may show in a result


@dataclass
class KernelResult:
    name: str
    verdict: str  # "pass", "fail" or "unchecked"
    examples: int = 0
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""  # why the verdict is "unchecked"
    file: str = ""  # where the function is declared or defined
    device: str = ""
    seed: int = 0
    signature: str = ""
    accuracy: list[Accuracy] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    wide_share: float = 0.0  # share of elements, on ordinary values, whose budget exceeds the exact value
    audited: int = 0  # examples whose exact values mpmath recomputed
    omissions: list[Omission] = field(default_factory=list)  # what was not checked, the gravest first
    limits: list[Limit] = field(default_factory=list)
    contract: str = ""  # keyword arguments that state what was inferred and the limits, ready to paste
    notes: list[str] = field(default_factory=list)  # how the check went, such as the roundings that were granted
    target: str = "sm_90"  # the card that the kernel was compiled for
    atomics: bool = False  # a launch used float atomics, so two runs on the same examples may give other bits
    digests: list[Digest] = field(default_factory=list, repr=False)
    lists_limits: bool = True  # not in a file from a release that knew of none

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"
