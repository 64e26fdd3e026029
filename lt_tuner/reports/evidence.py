"""What advice rests on: other records of the same card, and the alignment of a product's rows."""

from collections.abc import Iterable
from dataclasses import replace

from lt_tuner.problems import Problem
from lt_tuner.problems.alignment import unaligned_sizes
from lt_tuner.problems.problem import BITS
from lt_tuner.problems.rules import RULES
from lt_tuner.store.record import Record

_LARGE_GAIN, _LEAST_SAVING_US = 1.25, 2.0
_TENSOR_CORE_TYPES = ("fp16", "bf16", "tf32", "int8")


class Peers:
    def __init__(self, records: Iterable[Record]) -> None:
        self._kinds: dict[Problem, list[Record]] = {}
        self._rates: dict[str, tuple[float, float]] = {}
        for record in sorted(records, key=lambda record: record.time_us):
            problem, time_us = record.problem, record.time_us
            self._kinds.setdefault(_kind(problem), []).append(record)
            if RULES[problem.op].is_dense and not sizes_to_pad(problem):
                gb_s, tflop_s = self._rates.get(problem.dtype, (0, 0))
                self._rates[problem.dtype] = (
                    max(gb_s, record.bytes_moved / time_us / 1e3),
                    max(tflop_s, record.flop / time_us / 1e6),
                )

    def much_faster(self, problem: Problem, time_us: float) -> Record | None:
        """The fastest record of another problem that does at least the same work."""
        for record in self._kinds.get(_kind(problem), ()):
            other = record.problem
            if not is_large_gain(time_us, record.time_us):
                break
            if other.m >= problem.m and other.n >= problem.n and other.k >= problem.k:
                return record
        return None

    def best_rates(self, dtype: str) -> tuple[float | None, float | None]:
        """The GB/s and TFLOP/s that aligned products have reached."""
        gb_s, tflop_s = self._rates.get(dtype, (0, 0))
        return gb_s or None, tflop_s or None


def is_large_gain(before_us: float, after_us: float) -> bool:
    return before_us >= max(_LARGE_GAIN * after_us, after_us + _LEAST_SAVING_US)


def _kind(problem: Problem) -> Problem:
    return replace(problem, m=1, n=1, k=1, first_m=None, layout="")


def sizes_to_pad(problem: Problem) -> list[str]:
    """The names of the unaligned sizes, if padding them would let tensor cores take the product."""
    if (
        not RULES[problem.op].is_dense
        or problem.dtype not in _TENSOR_CORE_TYPES
        or problem.out_dtype not in BITS
    ):
        return []
    return [name for name in "mnk" if name in unaligned_sizes(problem) and getattr(problem, name) > 1]
