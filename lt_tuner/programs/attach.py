"""Routes and counts the products of one process of `lt-tuner run`."""

from pathlib import Path

from lt_tuner.integrations import route_torch
from lt_tuner.ops.call import Miss
from lt_tuner.programs.journal import Journal
from lt_tuner.routing.router import ROUTER
from lt_tuner.routing.stats import Cell, Count, MissKind


def attach(directory: str, misses: str, on_cpu: bool) -> None:
    journal = Journal(Path(directory), Path(misses))

    def new_cell(kind: MissKind) -> Cell:
        # Else a tuned run would still report misses with no record, and list nothing to tune.
        reason = Miss.VIEW if kind.reason is Miss.NO_RECORD and not kind.suits_a_plan else kind.reason
        try:
            return journal.cell(reason.value, kind.by_default, kind.untuned(on_cpu))
        except OSError:  # a daemon has outlived the run, and must go on
            return Count()

    ROUTER.counts.hits, ROUTER.counts.new_cell = journal.cell(None, False, None), new_cell
    if on_cpu:
        route_torch.BACKEND = "CPU"
    route_torch.route_torch()
