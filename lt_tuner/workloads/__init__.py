"""Reads the problems in users' options, files and models."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lt_tuner.errors import InputError
from lt_tuner.problems import ProblemOptions, make_problem
from lt_tuner.problems.ranges import parse_tokens
from lt_tuner.problems.spelling import Shape, parse_size
from lt_tuner.problems.workload_entry import WorkloadEntry, made_invariant, merged
from lt_tuner.store.locations import PathLike
from lt_tuner.workloads.files import read_file
from lt_tuner.workloads.model import model_entries


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Where problems come from, as the user wrote it."""

    shapes: Iterable[Shape] = ()
    files: Iterable[PathLike] = ()
    counted: Iterable[WorkloadEntry] = ()  # in a running program
    model: PathLike | None = None
    tokens: object = None
    tp: object = None
    merged: bool = False
    fused: bool = False
    batch_invariant: bool = False

    def entries(self, options: ProblemOptions) -> list[WorkloadEntry]:
        """Each problem once, in the order given. `options` fill in what a file leaves unsaid."""
        found = [WorkloadEntry(make_problem(shape, options)) for shape in self.shapes]
        found += self.counted
        for file in self.files:
            found += read_file(Path(file).expanduser(), options)
        if self.model is not None:
            tokens = parse_tokens(1 if self.tokens is None else self.tokens)
            tp = parse_size("tp", 1 if self.tp is None else self.tp)
            found += model_entries(str(self.model), tokens, tp, options, self.merged, self.fused)
        elif self.tokens is not None or self.tp is not None:
            raise InputError(
                "tokens and tp go with a model; a shape has its own range, as in 1-512x4096x4096"
            )
        elif self.merged or self.fused:
            raise InputError("merged and fused go with a model")
        return merged(map(made_invariant, found) if self.batch_invariant else found)
