"""`lt_tuner.search`, and the run that it shares with `lt-tuner search`."""

import math
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from lt_tuner.errors import InputError, LtTunerWarning, SearchError
from lt_tuner.problems import Problem, ProblemOptions
from lt_tuner.problems.limits import DEFAULT_BUDGET_S, DEFAULT_MODEL_BUDGET_S
from lt_tuner.problems.spelling import Shape
from lt_tuner.store.locations import PathLike, user_cache
from lt_tuner.store.record import Record
from lt_tuner.tuning.agenda import agenda, parts_of, with_total_budget
from lt_tuner.tuning.messages import SearchOptions
from lt_tuner.tuning.progress import Search, search_with_progress
from lt_tuner.tuning.session import Outcome, Session
from lt_tuner.tuning.upgrade import read_older
from lt_tuner.workloads import Workload


def search(
    shape: Shape | Iterable[Shape] | None = None,
    *,
    from_: PathLike | Iterable[PathLike] | None = None,
    model: PathLike | None = None,
    tokens: object = None,
    tp: int | None = None,
    merged: bool = False,
    fused: bool = False,
    op: str | None = None,
    dtype: object = None,
    dtype_b: object = None,
    layout: str | None = None,
    out_dtype: object = None,
    scale_mode: str | None = None,
    fast_accum: bool = False,
    epilogue: str | None = None,
    batch: int = 1,
    scale_layout: str | None = None,
    dim: int | None = None,
    fusion: str | None = None,
    experts: int | None = None,
    top_k: int | None = None,
    upgrade: PathLike | None = None,
    budget: float | None = None,
    total_budget: float | None = None,
    batch_invariant: bool = False,
    match_torch: bool = False,
    force: bool = False,
    cache: PathLike | None = None,
    device: object = None,
    quiet: bool = False,
) -> list[Record]:
    """Tunes each problem, as `lt-tuner search` does with the same options, and returns the records.

    `shape` is "MxNxK", (M, N, K), or a list of those; types are names or torch dtypes. A range of M, as in
    "1-512x4096x4096", gives a record for each of its intervals. The next dispatch in this process uses the
    results. If some problems cannot be tuned, the others still are, and then `SearchError` is raised. An
    `LtTunerWarning` says where torch's own result is wrong, and what the total budget left untuned.
    """
    arguments = locals()
    options = ProblemOptions(**{each.name: arguments[each.name] for each in fields(ProblemOptions)})
    files = [] if from_ is None else [from_] if isinstance(from_, str | os.PathLike) else from_
    workload = Workload(
        shapes=_shapes(shape),
        files=files,
        model=model,
        tokens=tokens,
        tp=tp,
        merged=merged,
        fused=fused,
        batch_invariant=batch_invariant,
    )
    run = SearchRun(workload, options, upgrade, budget, total_budget, match_torch, force)
    if not (run.entries or run.older):
        raise InputError("nothing to tune: pass a shape such as '16x4096x4096', from_=FILE or model=NAME")
    with run.started(cache, device_index(device)):
        run.search(quiet)
    outcomes = run.outcomes
    records = [record for outcome in outcomes for record in outcome.records]
    for message in remarks(outcomes):
        warnings.warn(message, LtTunerWarning, stacklevel=2)
    if failures := {each.problem.key: each.failure for each in outcomes if each.status == "failed"}:
        lines = (f"could not tune {key}: {reason}" for key, reason in failures.items())
        raise SearchError("\n".join(lines), failures, records)
    return records


class SearchRun:
    """One search of a workload. It checks its input when it is made, before any worker starts."""

    def __init__(
        self,
        workload: Workload,
        problem_options: ProblemOptions,
        upgrade: PathLike | None,
        budget: float | None,
        total_budget: float | None,
        match_torch: bool,
        force: bool,
    ) -> None:
        self.entries = workload.entries(problem_options)
        self.older = [] if upgrade is None else read_older(upgrade)
        if budget is None:
            budget = DEFAULT_BUDGET_S if workload.model is None else DEFAULT_MODEL_BUDGET_S
        check_seconds("budget", budget)
        check_seconds("total budget", total_budget)
        if match_torch and any(entry.problem.batch_invariant for entry in self.entries):
            raise InputError(
                "torch's bits depend on M, so no plan can both match them and be batch-invariant"
            )
        self._options, self._total_budget = SearchOptions(float(budget), match_torch, force), total_budget
        self._found: dict[Problem, Outcome] = {}

    @contextmanager
    def started(self, cache: PathLike | None, device: int) -> Iterator[Session]:
        with Session(user_cache(cache), device) as self._session:
            self.entries = self._session.expect(self.entries, self.older)
            self.problems = agenda(self.entries)
            yield self._session

    def search(self, quiet: bool, shared: Search | None = None, gpus: int = 1) -> None:
        """Runs the search in this session, or through `shared`, which divides it among `gpus`."""
        options = with_total_budget(self._total_budget, self._options, self.problems, gpus)
        for outcome in search_with_progress(shared or self._session.search, self.problems, options, quiet):
            self._found[outcome.problem] = outcome

    @property
    def outcomes(self) -> list[Outcome]:
        """The outcomes so far, in the order that the problems were given in."""
        parts = dict.fromkeys(part for entry in self.entries for part in parts_of(entry.problem))
        return [self._found[part] for part in parts if part in self._found]


def remarks(outcomes: Sequence[Outcome]) -> list[str]:
    """The warnings that the outcomes call for."""
    messages = [
        f"torch's default is WRONG on {record.problem}: {record.torch.detail}. "
        "The stored plan is right, and the dispatcher will not fall back to torch on this shape."
        for outcome in outcomes
        for record in outcome.records
        if record.torch.verdict == "wrong"
    ]
    if deferred := sum(outcome.status == "deferred" for outcome in outcomes):
        messages.append(
            f"the total budget left {deferred} of {len(outcomes)} untuned; a rerun goes on to them"
        )
    return messages


def device_index(device: object) -> int:
    """A GPU's number from 1, "cuda:1" or a torch.device; by default, this process's current one."""
    text = "cuda" if device is None else str(device).strip().lower()
    if not (match := re.fullmatch(r"cuda|(?:cuda:)?(\d{1,4})", text)):
        raise InputError(f"the device must be a GPU, such as 0 or 'cuda:1', not {device!r}")
    if match[1]:
        return int(match[1])
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def check_seconds(name: str, seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise InputError(f"the {name} must be a positive number of seconds, not {seconds!r}")


def _shapes(shape: Any) -> list[Shape]:
    if shape is None:
        return []
    items = [shape] if isinstance(shape, str) or not isinstance(shape, Iterable) else list(shape)
    return items if all(isinstance(item, Iterable) for item in items) else [shape]
