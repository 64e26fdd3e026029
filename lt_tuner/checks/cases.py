"""Finds the records that a check must look at, without writing to the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from lt_tuner.errors import CacheError
from lt_tuner.problems import Problem
from lt_tuner.store import cache_file
from lt_tuner.store.cache_file import CacheFile, DamagedFileError, UnknownRecordError
from lt_tuner.store.catalog import Catalog, StoredRecord
from lt_tuner.store.locations import shipped_cache
from lt_tuner.store.record import Target
from lt_tuner.tuning.messages import Finding, Verdict


@dataclass
class Case:
    """One row of the results: what is known already, and the records to judge, each for the target given."""

    name: str
    card: str = ""
    findings: list[Finding] = field(default_factory=list)
    records: list[tuple[StoredRecord, Target]] = field(default_factory=list)


class CacheContents:
    def __init__(self, directory: Path, card: str | None = None) -> None:
        self._directory, self._card = directory, card
        self.files: list[CacheFile] = []
        self.faults: list[Case] = []
        for path in sorted(directory.glob("*.json")):
            try:
                file = _read(path)
            except DamagedFileError as error:
                self.faults.append(Case(path.name, findings=[Finding(Verdict.WRONG, str(error))]))
            else:
                if file and file.target.is_named(card):
                    self.files.append(file)
        self.files.sort(key=lambda file: -file.target.cublaslt)

    def latest_targets(self) -> list[Target]:
        """Each card with the latest library that it has records for, which a static check assumes."""
        targets = {file.target.hardware: file.target for file in reversed(self.files)}
        return sorted(targets.values(), key=str)

    def whole(self, targets: Sequence[Target], wants: Callable[[Problem], bool]) -> list[Case]:
        cases = [case for target in targets for case in self._cases_of(target, wants)]
        if cases or not targets:
            return cases
        # A cache from other cards alone must not pass for checked.
        foreign = (case.name for other in self.latest_targets() for case in self._cases_of(other, wants))
        missing = Finding(Verdict.UNCOVERED, f"no record for the {targets[0].card}")
        return [Case(name, targets[0].card, [missing]) for name in dict.fromkeys(foreign)]

    def serving(self, targets: Sequence[Target], problems: Sequence[Problem]) -> list[Case]:
        """A case for each problem, with the records that the dispatcher would replay, shipped or not."""
        targets = targets or CacheContents(shipped_cache(), self._card).latest_targets()
        lookups = [_Lookup(self._directory, target) for target in targets]
        return [_joined([lookup.case(problem) for lookup in lookups], problem) for problem in problems]

    def _cases_of(self, target: Target, wants: Callable[[Problem], bool]) -> Iterator[Case]:
        """The card's wanted records, with another library's only where none has taken their place."""
        newer: list[Catalog] = []
        files = (file for file in self.files if file.target.hardware == target.hardware)
        for file in sorted(files, key=lambda file: file.target != target):
            for key in file.entries:
                try:
                    record = file.record(key)
                except CacheError as error:
                    if file.target == target:
                        is_unknown = isinstance(error, UnknownRecordError)
                        verdict = Verdict.INCONCLUSIVE if is_unknown else Verdict.WRONG
                        yield Case(key, target.card, [Finding(verdict, str(error))])
                    continue
                points = map(record.problem.at, record.problem.rows)
                if wants(record.problem) and not all(any(c.holds(each) for c in newer) for each in points):
                    stored = StoredRecord(file.path, file.target, record)
                    yield Case(key, target.card, records=[(stored, target)])
            newer.append(Catalog([self._directory], file.target, lambda _: None))


class _Lookup:
    def __init__(self, directory: Path, target: Target) -> None:
        self._target = target
        self._refusals: list[CacheError] = []
        self._catalog = Catalog([directory, shipped_cache()], target, self._refusals.append, any_library=True)

    def case(self, problem: Problem) -> Case:
        self._refusals.clear()
        found = {m: self._best_record(problem.at(m), problem.batch_invariant) for m in problem.rows}
        records = {each.record.problem: (each, self._target) for each in found.values() if each}
        case = Case(problem.key, self._target.card, records=list(records.values()))
        case.findings += [Finding(Verdict.WRONG, str(error)) for error in self._refusals[:1]]
        if gaps := [list(run) for known, run in groupby(found, lambda m: bool(found[m])) if not known]:
            spans = ", ".join("-".join(map(str, sorted({run[0], run[-1]}))) for run in gaps)
            where = f" at M = {spans}" if records else ""
            case.findings.append(_uncovered(problem, f"{case.card}{where}"))
        return case

    def _best_record(self, problem: Problem, batch_invariant: bool) -> StoredRecord | None:
        """The problem's first record that holds under this library, or else its first stale one."""
        outdated = None
        for listed in self._catalog.serving(problem):
            if listed.record.problem.batch_invariant or not batch_invariant:
                if listed.holds_under(self._target.cublaslt):
                    return listed
                outdated = outdated or listed
        return outdated


def _read(path: Path) -> CacheFile | None:
    """Reads a cache file, or returns None for other JSON kept beside it, such as a list of shapes."""
    try:
        file = cache_file.read(path)
    except CacheError:
        if cache_file.is_named_as_one(path):
            raise
        return None
    if file and file.target.file_name != path.name:
        raise DamagedFileError(f"{path} is never read, unless it is named {file.target.file_name}")
    return file


def _joined(cases: Sequence[Case], problem: Problem) -> Case:
    """Merges the cards' cases for a problem, which is uncovered only if no card has a record."""
    holding = [case for case in cases if case.records or case.findings[0].verdict == Verdict.WRONG]
    if not holding:
        return Case(problem.key, findings=[_uncovered(problem, " or the ".join(case.card for case in cases))])
    return Case(
        problem.key,
        ", ".join(case.card for case in holding),
        [finding for case in holding for finding in case.findings],
        [record for case in holding for record in case.records],
    )


def _uncovered(problem: Problem, card: str) -> Finding:
    kind = "batch-invariant record" if problem.batch_invariant else "record"
    return Finding(Verdict.UNCOVERED, f"no {kind} for the {card}" if card else f"no {kind}")
