"""Runs cases in the emulator, and sums up how they went."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import rocke
from aiter_kernels.case import ARCHES, Case
from rocke.analysis import analyze_hsaco, count_of


@dataclass(frozen=True)
class Outcome:
    error: float | None  # as a multiple of the bound; None if a launch was stopped
    failure: str | None
    warnings: frozenset[str] = frozenset()  # their kinds
    seconds: float = 0


Results = Sequence[tuple[Case, Outcome]]


def load(file: Path) -> str | None:
    """Why the emulator could not run all of a code object, if it could not."""
    try:
        kernels = analyze_hsaco(file).kernels
    except ValueError as error:
        return str(error)
    return next((str(each) for kernel in kernels for each in kernel.unsupported or ()), None)


@cache
def listed(cases: Callable[[Path], Iterator[Case]], checkout: Path) -> list[Case]:
    return list(cases(checkout))


def run(
    cases: Callable[[Path], Iterator[Case]], checkout: Path, index: int, sanitize: bool
) -> Outcome:
    """It takes a case by its index, since a closure cannot be sent to a worker process."""
    case = listed(cases, checkout)[index]
    start = time.process_time()
    device = rocke.open_emulator(
        case.arch, sanitize=sanitize, strict=False, warn=case.findings, threads=1
    )
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rocke.KernelWarning)
        try:
            error = case.check(device)
        except (rocke.Error, ValueError, TypeError) as fault:
            failure: str | None = str(fault)
    found = {each.message.kind for each in caught if isinstance(each.message, rocke.KernelWarning)}
    if error is not None:
        failure = _failure(error, case.spoiled, case.findings.keys() - found if sanitize else set())
    return Outcome(error, failure, frozenset(found), time.process_time() - start)


def _failure(error: float, spoiled: bool, absent: set[str]) -> str | None:
    if spoiled and error <= 1:
        return "it is listed as spoiled by a finding, but matches."
    if not spoiled and not error <= 1:
        return f"its error is {error:.3g} times the bound."
    if absent:
        return f"it lists {' and '.join(sorted(absent))}, which the sanitizer did not find."
    return None


def objects_of(checkout: Path) -> list[Path]:
    return [file for arch in ARCHES for file in sorted((checkout / "hsa" / arch).rglob("*.co"))]


def name_of(file: Path, checkout: Path) -> str:
    """A code object's path from its architecture on."""
    return file.relative_to(checkout / "hsa").as_posix()


def family_table(checkout: Path, families: Mapping[str, Iterable[str]], results: Results) -> str:
    """Markdown. It counts code objects, and one matches only if it does in all of its cases."""
    names = {file: name_of(file, checkout) for file in objects_of(checkout)}
    rows: list[Sequence[object]] = []
    unclaimed = set(names)
    for family, patterns in families.items():
        for arch in ARCHES:
            wanted = [f"{arch}/{pattern}" for pattern in patterns]
            files = {f for f in names if any(fnmatchcase(names[f], each) for each in wanted)}
            unclaimed -= files
            own = [each for each in results if (each[0].family, each[0].arch) == (family, arch)]
            if files or own:
                rows.append([family, arch, len(files), *_counts(own)])
    for arch in ARCHES:
        if count := sum(names[file].startswith(f"{arch}/") for file in unclaimed):
            rows.append(["Other", arch, count, *_counts([])])
    rows.append(["All", "", len(names), *_counts(results)])
    head = ["Family", "Target", "Objects", "Launched", "Match NumPy"]
    head += ["Shipped hazards", "True findings", "Failed"]
    return markdown_table(head, rows, labels=2)


def markdown_table(head: Sequence[str], rows: Iterable[Sequence[object]], labels: int) -> str:
    """The columns after the first `labels` hold numbers, and are aligned to the right."""
    rule = ["---"] * labels + ["---:"] * (len(head) - labels)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, rule, *rows))


def _counts(results: Results) -> list[int]:
    launched = {case.file for case, _ in results}
    wrong = {case.file for case, got in results if got.error is None or not got.error <= 1}
    # The only warnings that a case does not list are the hazards that AMD ships.
    hazards = {case.file for case, got in results if got.warnings.difference(case.findings)}
    findings = {case.file for case, got in results if _confirmed(case, got)}
    failed = {case.file for case, got in results if got.failure}
    return [len(files) for files in (launched, launched - wrong, hazards, findings, failed)]


def _confirmed(case: Case, outcome: Outcome) -> list[tuple[str, str]]:
    kinds = () if outcome.failure else outcome.warnings
    return [(kind, what) for kind, what in case.findings.items() if kind in kinds]


def true_findings(results: Results) -> list[str]:
    """Each finding once, as an item of a Markdown list."""
    files: dict[tuple[str, str, str], set[Path]] = {}
    for case, outcome in results:
        for kind, what in _confirmed(case, outcome):
            files.setdefault((case.family, kind, what), set()).add(case.file)
    return [
        f"- {family}, `{kind}` in {count_of(len(found), 'kernel')}: {what}"
        for (family, kind, what), found in files.items()
    ]
