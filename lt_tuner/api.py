"""`lt_tuner.search`."""

import math
import os
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from lt_tuner.errors import InputError, LtTunerWarning, SearchError
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.limits import DEFAULT_BUDGET_S
from lt_tuner.problems.spelling import Shape
from lt_tuner.store.locations import PathLike, user_cache
from lt_tuner.store.record import Record
from lt_tuner.tuning.messages import Ask
from lt_tuner.tuning.progress import search_with_progress
from lt_tuner.tuning.session import Session
from lt_tuner.workloads import collect_problems


def search(
    shape: Shape | Iterable[Shape] | None = None,
    *,
    from_: PathLike | Iterable[PathLike] | None = None,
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
    budget: float = DEFAULT_BUDGET_S,
    match_torch: bool = False,
    force: bool = False,
    cache: PathLike | None = None,
    device: object = None,
    quiet: bool = False,
) -> list[Record]:
    """Tunes each problem, as `lt-tuner search` does with the same options, and returns the records.

    `shape` is "MxNxK", (M, N, K), or a list of those; types are names or torch dtypes. The next dispatch in
    this process uses the results. If some problems cannot be tuned, the others still are, and then
    `SearchError` is raised. Where torch's own result is wrong, an `LtTunerWarning` says so.
    """
    options = ProblemOptions(
        op=op,
        dtype=dtype,
        dtype_b=dtype_b,
        layout=layout,
        out_dtype=out_dtype,
        scale_mode=scale_mode,
        fast_accum=fast_accum,
        epilogue=epilogue,
        batch=batch,
        scale_layout=scale_layout,
        dim=dim,
    )
    files = [] if from_ is None else [from_] if isinstance(from_, str | os.PathLike) else from_
    problems = collect_problems(_shapes(shape), files, options)
    if not problems:
        raise InputError("nothing to tune: pass a shape such as '16x4096x4096', or from_=FILE")
    ask = make_ask(budget, match_torch, force)
    with Session(user_cache(cache), device_index(device)) as session:
        outcomes = list(search_with_progress(session, problems, ask, quiet))
    records = [outcome.record for outcome in outcomes if outcome.record]
    for record in records:
        if record.torch.verdict == "wrong":
            warnings.warn(torch_is_wrong(record), LtTunerWarning, stacklevel=2)
    if failures := {outcome.problem.key: outcome.failure for outcome in outcomes if not outcome.record}:
        lines = (f"could not tune {key}: {reason}" for key, reason in failures.items())
        raise SearchError("\n".join(lines), failures, records)
    return records


def make_ask(budget: float, match_torch: bool, force: bool) -> Ask:
    if not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise InputError(f"the budget must be a positive number of seconds, not {budget!r}")
    return Ask(float(budget), match_torch, force)


def device_index(device: object) -> int:
    """A GPU's number from 1, "cuda:1" or a torch.device; by default, this process's current one."""
    match = re.fullmatch(
        r"cuda|(?:cuda:)?(\d{1,4})", "cuda" if device is None else str(device).strip().lower()
    )
    if match is None:
        raise InputError(f"the device must be a GPU, such as 0 or 'cuda:1', not {device!r}")
    if match[1]:
        return int(match[1])
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def torch_is_wrong(record: Record) -> str:
    return (
        f"torch's default is WRONG on {record.problem}: {record.torch.detail}. "
        "The stored plan is right, and the dispatcher will not fall back to torch on this shape."
    )


def _shapes(shape: Any) -> list[Shape]:
    if shape is None:
        return []
    items = [shape] if isinstance(shape, str) or not isinstance(shape, Iterable) else list(shape)
    return items if all(isinstance(item, Iterable) for item in items) else [shape]
