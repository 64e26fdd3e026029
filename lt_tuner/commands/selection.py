"""Narrows stored records by the problem options. One that is left out matches anything."""

from dataclasses import replace
from pathlib import Path

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import warn
from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.problem import canonical_layout
from lt_tuner.problems.rules import OPTION_PARSERS, RULES, parse_op
from lt_tuner.problems.workload_entry import CallCounts
from lt_tuner.reports.coverage import coverage_of
from lt_tuner.reports.entries import CardEntries, by_card
from lt_tuner.store.catalog import StoredRecord, list_records
from lt_tuner.store.locations import shipped_cache, user_cache

_MOST_LISTED = 20


class Selection:
    def __init__(self, context: typer.Context) -> None:
        given, workload = options.problem_options(context), options.workload(context)
        self.workload = replace(workload, shapes=()).entries(given)  # from files and a model
        self.calls = CallCounts(self.workload) if self.workload else None
        rule = RULES[op := parse_op(given.op)]
        needs_options = rule.has_experts or rule.has_heads
        of_sizes = ProblemOptions(op=None if needs_options else rule.fuses or op, dim=given.dim)
        self._sizes = [make_problem(each, of_sizes) for each in workload.shapes]
        self._required = {
            name: parse(value) for name, parse in OPTION_PARSERS.items() if (value := getattr(given, name))
        }
        if given.op:
            self._required["op"] = op if rule.fuses or needs_options else make_problem("2x1x256", given).op
        self._layout = str(self._required.pop("layout", rule.layout or ""))

    def wants(self, problem: Problem) -> bool:
        if self.calls and self.calls.of(problem):
            return True
        # A single row or column is stored under one layout, whichever the search was given.
        if self._layout and problem.layout != canonical_layout(self._layout, problem.m, problem.n, problem.k):
            return False
        in_shapes = not (self._sizes or self.calls) or any(
            problem.shared_rows(each) and (problem.n, problem.k) == (each.n, each.k) for each in self._sizes
        )
        return in_shapes and all(getattr(problem, name) == value for name, value in self._required.items())


def stored_records(directories: list[Path], card: str | None) -> list[StoredRecord]:
    """The directories' records in file order. What cannot be read is skipped with a warning."""
    listed = (each for directory in directories for each in list_records(directory, warn))
    return [each for each in listed if each.target.is_named(card)]


def cache_directories(cache: Path | None, shipped: bool) -> list[Path]:
    if cache is not None and not user_cache(cache).is_dir():
        raise InputError(f"the cache {cache} is not a directory")
    return list(dict.fromkeys([user_cache(cache), *([shipped_cache()] if shipped else [])]))


def natural_order(problem: Problem) -> tuple[object, ...]:
    return (problem.op, problem.dtype, problem.n, problem.k, problem.m, problem.key)


def chosen_cards(
    context: typer.Context, cache: Path | None, shipped: bool, card: str | None
) -> list[CardEntries]:
    """The selected records, card by card. Raises InputError if there are none."""
    directories, selection = cache_directories(cache, shipped), Selection(context)
    # Records that are not selected are still evidence for advice, and may override one that is.
    listed = stored_records(directories, card)
    cards = by_card(listed, selection.wants, selection.calls, warn)
    if not cards:
        hint = "" if shipped else ", and --shipped adds those that come with lt-tuner"
        places = " or ".join(map(str, directories))
        raise InputError(f"no matching records in {places}: `lt-tuner search` makes them{hint}")
    for each in cards:
        each.entries.sort(key=lambda entry: natural_order(entry.problem))
        if selection.workload:
            each.coverage = coverage_of(selection.workload, (record.problem for record in each.records))
            if gaps := each.coverage.gaps:
                lines = [f"{gap.percent:>10}  {gap.problem}" for gap in gaps[:_MOST_LISTED]]
                more = [f"and {len(gaps) - _MOST_LISTED:,} more"] * (len(gaps) > _MOST_LISTED)
                warn("\n".join([f"{each.target.card}: {each.coverage}", *lines, *more]))
    return cards
