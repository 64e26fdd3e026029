"""Times our own kernels and the rewrites, untuned and tuned: `python -m benchmarks.kernels`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import geometric_mean
from unittest.mock import patch

from benchmarks import harness
from benchmarks.harness import Field
from benchmarks.kernel_cases import GROUPS
from lt_tuner import Problem, dispatcher
from lt_tuner.problems.limits import DEFAULT_BUDGET_S
from lt_tuner.store import locations
from lt_tuner.tuning.messages import SearchOptions
from lt_tuner.tuning.session import Session

LIMITS = ("read", "copy")
FOUR_BIT_PEERS = ("tinygemm", "Humming")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", action="append", default=[], choices=GROUPS, help="time it untuned")
    parser.add_argument(
        "--tune", action="append", default=[], choices=GROUPS, help="time it untuned and tuned"
    )
    parser.add_argument("--cache", help="records that it already holds are not tuned again")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET_S)
    parser.add_argument("--peers", action="store_true", help="also torch.compile, CUB and Humming")
    arguments = parser.parse_args()

    if tuned := [problem for group in arguments.tune for problem in GROUPS[group][1]]:
        _tune(tuned, arguments)
    print(f"\n{harness.machine()}; times in microseconds")
    for group in dict.fromkeys([*arguments.tune, *arguments.group] or GROUPS):
        field_of, problems = GROUPS[group]
        times = [measure(field_of(problem, arguments.peers), problem in tuned) for problem in problems]
        report(problems, times)


def tune_as_asked(description: str | None, problems: list[Problem]) -> list[Problem]:
    """By the command line's --cache and --budget. Returns those that were searched."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cache", help="records that it already holds are not tuned again")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET_S, help="0 tunes nothing")
    arguments = parser.parse_args()
    dispatcher.configure(cache=arguments.cache)
    tuned = problems if arguments.budget else []
    _tune(tuned, arguments)
    return tuned


def _tune(problems: list[Problem], arguments: argparse.Namespace) -> None:
    with Session(locations.user_cache(arguments.cache)) as session:
        for outcome in session.search(problems, SearchOptions(arguments.budget)):
            print(f"{outcome.problem}: {outcome.record.summary if outcome.record else outcome.failure}")


@contextmanager
def no_records() -> Iterator[None]:
    with patch.object(locations, "lookup_order", return_value=[]):
        dispatcher.reload()
        yield
    dispatcher.reload()


def measure(field: Field, tuned: bool) -> dict[str, float]:
    rivals = {**field.rivals, "untuned": field.ours, **({"tuned": field.ours} if tuned else {})}
    times = harness.gpu_us(rivals, field.copies, rounds=15, captured_under={"untuned": no_records})
    if peers := [times[name] for name in FOUR_BIT_PEERS if name in times]:
        times["best peer"] = min(peers)
    return times


def report(problems: list[Problem], times: list[dict[str, float]]) -> None:
    names = list(dict.fromkeys(name for each in times for name in each))
    ours = [name for name in ("untuned", "tuned") if name in names]
    columns = [*(name for name in names if name not in ours), *ours]
    ratios = [(name, limit) for limit in LIMITS if limit in names for name in ours]
    if "best peer" in names or not ratios:
        ratios += [("best peer" if "best peer" in names else "torch", name) for name in ours]
    if "tuned" in names:
        ratios.append(("untuned", "tuned"))
    print()
    harness.print_table(
        ["problem", *columns, *map(" / ".join, ratios)],
        (
            [problem.key, *map(each.get, columns), *(each[a] / each[b] for a, b in ratios)]
            for problem, each in zip(problems, times, strict=True)
        ),
    )
    for a, b in ratios:
        print(f"{a} / {b}: geometric mean {geometric_mean(each[a] / each[b] for each in times):.3f}")


if __name__ == "__main__":
    main()
