"""The folder that holds one kernel's saved cases and scripts."""

import hashlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from verify.errors import UsageError
from verify.fuzz.checks.examiner import Report
from verify.fuzz.checks.problems import FAIL, Problem
from verify.fuzz.contract import Contract
from verify.fuzz.findings.saved import case_bytes, fingerprint, load_case, make_header
from verify.fuzz.findings.script import make_script
from verify.fuzz.inputs.case import Case
from verify.fuzz.inputs.domain import Domain
from verify.results.kernels import Finding
from verify.run import Context

DEFAULT_FOLDER = ".triton-verify/failures"
_MOST_REPLAYED = 20


def portable(text: str, context: Context) -> str:
    """Text with its paths as the user knows them: from the working directory, and not in a cluster worker's copy."""
    for folder, short in ((Path.cwd(), ""), (context.path("/"), "/")):
        if folder != Path("/"):
            text = re.sub(rf"(?<![\w/.-]){re.escape(str(folder))}/", short, text)
    return text


def source_file(contract: Contract) -> str:
    return contract.file or getattr(getattr(contract.function, "__code__", None), "co_filename", "")


def kernel_folder(root: str | Path, contract: Contract, context: Context) -> Path:
    """Two kernels of one name, in different files or with different signatures, get different folders."""
    identity = f"{portable(source_file(contract), context)}\n{contract.name}\n{contract.signature}"
    name = re.sub(r"[^\w-]+", "_", contract.name, flags=re.ASCII).strip("_-")[:60] or "kernel"
    return Path(root, f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}")


class Store:
    def __init__(self, root: str | Path, contract: Contract, domain: Domain, context: Context) -> None:
        self.contract, self.domain, self.context = contract, domain, context
        self.folder = kernel_folder(root, contract, context)

    def failures(self) -> Iterator[tuple[str, Case]]:
        """The newest saved failures that the contract still allows. A file that cannot be read is passed over."""
        files = sorted(self.context.path(self.folder).glob(f"{FAIL}-*.npz"), key=lambda file: -file.stat().st_mtime)
        for file in sorted(files[:_MOST_REPLAYED]):
            try:
                saved = load_case(file)
                if saved.header.fingerprint == fingerprint(self.contract) and saved.header.dtype in self.domain.dtypes:
                    yield file.name, saved.case(self.domain)
            except UsageError:
                continue

    def save(self, finding: Finding, report: Report, problem: Problem) -> None:
        """Writes the case and its script, and puts their paths in the finding. Raises OSError."""
        header = make_header(self.contract, self.domain, report.case)
        header.declared_in = portable(header.declared_in, self.context)
        header.functions = {role: portable(locator, self.context) for role, locator in header.functions.items()}
        content, digest = case_bytes(header, report.case)
        case = self.folder / f"{finding.severity}-{finding.kind}-{digest}.npz"
        script = make_script(header, report, replace(problem, message=finding.message))
        self.context.save(case, content)
        self.context.save(case.with_suffix(".py"), script.encode())
        unnamed = [] if header.declared_in else [role for role, locator in header.functions.items() if not locator]
        finding.case, finding.script = str(case), str(case.with_suffix(".py"))
        finding.replay = shlex.join(["triton-verify", "replay", str(case)])
        finding.replay += "".join(f" --{role} PATH:FUNCTION" for role in unnamed if role != "accept")
