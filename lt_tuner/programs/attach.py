"""Turns on `route_torch` in one process of `lt-tuner run`, and counts its hits and misses."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

from lt_tuner.cuda import nvrtc
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.dispatcher.counts import Cell, MissKind
from lt_tuner.integrations.torch import route_torch
from lt_tuner.ops.call import Miss
from lt_tuner.programs.journal import CAPTURED, Address, Journal


def attach(address: Sequence[str], on_cpu: bool, warn: Callable[[str], None]) -> None:
    _preload()
    journal = Journal(Address(*address), warn)

    def new_cell(kind: MissKind) -> Cell:
        # Else a tuned run would still report misses with no record, and list nothing to tune.
        reason = Miss.VIEW if kind.reason is Miss.NO_RECORD and not kind.suits_a_plan else kind.reason
        return journal.cell(reason.value, kind.by_default, kind.untuned(on_cpu))

    DISPATCHER.counts.hits, DISPATCHER.counts.new_cell = journal.cell(None, False, None), new_cell
    DISPATCHER.counts.on_captured = partial(journal.cell, CAPTURED, False)
    if on_cpu:
        route_torch.BACKEND = "CPU"
    # vLLM then promises that a row's bits do not depend on M, which only our plugin can keep.
    if os.environ.get("VLLM_BATCH_INVARIANT", "").strip() in ("", "0"):
        route_torch.SWITCH_OF_RUN.turn_on()


def _preload() -> None:
    """Loads the files that a first product needs, before the program can drop its right to read them."""
    import_module("lt_tuner.adapters.pytorch.dynamo")
    for path in nvrtc.source_files().values():
        nvrtc.sources(path)
