"""`lt-tuner show`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import say
from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.problem import canonical_layout
from lt_tuner.problems.rules import OPTION_PARSERS, parse_op
from lt_tuner.problems.spelling import Shape


@options.takes_problems
def show(
    context: typer.Context,
    cache: options.Cache = None,
    shipped: Annotated[bool, typer.Option(help="Also list the records that come with lt-tuner.")] = True,
    as_json: options.Json = False,
) -> None:
    """List stored records. Problem options narrow the list; one that is left out matches anything."""
    from lt_tuner.commands.tables import print_json, print_records
    from lt_tuner.store.catalog import list_records
    from lt_tuner.store.locations import shipped_cache, user_cache

    if cache is not None and not user_cache(cache).is_dir():
        raise InputError(f"the cache {cache} is not a directory")
    given = options.problem_options(context)
    workload = options.workload(context)
    whole = [each.problem for each in replace(workload, shapes=()).demands(given)]
    wanted = _selector(workload.shapes, whole, given)
    directories = dict.fromkeys([user_cache(cache), *([shipped_cache()] if shipped else [])])
    listed = [
        each
        for directory in directories
        for each in list_records(directory, lambda error: say(f"warning: {error}"))
        if wanted(each.record.problem)
    ]
    if as_json:
        print_json(
            [
                {
                    "key": each.record.problem.key,
                    "file": str(each.path),
                    "target": each.target.model_dump(),
                    "record": each.record.model_dump(mode="json"),
                }
                for each in listed
            ]
        )
        return
    for (path, target), group in groupby(listed, lambda each: (each.path, each.target)):
        records = sorted((each.record for each in group), key=lambda record: _natural(record.problem))
        print(f"{path}{' (shipped)' if path.parent == shipped_cache() else ''}")
        print_records(str(target), records)
        print()
    if not listed:
        print(f"No matching records in {' or '.join(map(str, directories))}. `lt-tuner search` makes them.")


def _selector(
    shapes: Iterable[Shape], from_files: list[Problem], given: ProblemOptions
) -> Callable[[Problem], bool]:
    sizes = [make_problem(shape, ProblemOptions(op=given.op, dim=given.dim)) for shape in shapes]
    required = {
        name: parse(value) for name, parse in OPTION_PARSERS.items() if (value := getattr(given, name))
    }
    if given.op:
        required["op"] = make_problem("2x1x256", given).op
    layout = str(required.pop("layout", "nt" if parse_op(given.op) == "linear" else ""))

    def wanted(problem: Problem) -> bool:
        if any(_share_a_shape(problem, each) and problem.at(1) == each.at(1) for each in from_files):
            return True
        # A single row or column is stored under one layout, whichever the search was given.
        if layout and problem.layout != canonical_layout(layout, problem.m, problem.n, problem.k):
            return False
        in_shapes = any(_share_a_shape(problem, each) for each in sizes) or not (sizes or from_files)
        return in_shapes and all(getattr(problem, name) == value for name, value in required.items())

    return wanted


def _share_a_shape(first: Problem, second: Problem) -> bool:
    overlap = max(first.rows.start, second.rows.start) <= min(first.m, second.m)
    return overlap and (first.n, first.k) == (second.n, second.k)


def _natural(problem: Problem) -> tuple[object, ...]:
    return (problem.op, problem.dtype, problem.n, problem.k, problem.m, problem.key)
