"""Where another shape or type would be much faster, on the evidence of the same card's records."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lt_tuner.problems import Problem
from lt_tuner.problems.alignment import FAST_ROW_BYTES, padded, unaligned_sizes
from lt_tuner.problems.problem import BITS
from lt_tuner.problems.rules import RULES
from lt_tuner.reports.entries import Entry, floor_of
from lt_tuner.reports.units import duration, ratio
from lt_tuner.store.record import TORCH, Record

_BEST_ROW_BYTES = 128
_LAUNCH_US = 4.0  # about what the smallest cuBLASLt product takes
_ARITHMETIC_BOUND = 100  # operations for each byte, above which memory limits no fp32 product
_LEAST_TF32_US = 20.0
_LARGE_GAIN, _LEAST_SAVING_US = 1.25, 2.0
_TENSOR_CORE_TYPES = ("fp16", "bf16", "tf32", "int8")


@dataclass(frozen=True)
class Advice:
    entry: Entry
    action: str
    evidence: str
    measured: bool  # else it is an estimate
    time_us: float | None  # of one call, once the advice is taken

    @property
    def saved_us(self) -> float:
        return self.entry.calls * (self.entry.record.time_us - self.time_us) if self.time_us else 0


def advise(entries: Iterable[Entry], records: Iterable[Record]) -> list[Advice]:
    """Advice for the entries, ordered by the time that it would save."""
    peers = _Peers(records)
    found: list[Advice] = []
    for entry in entries:
        shape = _faster_shape_advice(entry, peers) or _padding_advice(entry, peers)
        found += filter(None, (shape, _tf32_advice(entry, peers)))
    return sorted(found, key=lambda advice: -advice.saved_us)


class _Peers:
    """The same card's records, on which advice rests."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._kinds: dict[Problem, list[Record]] = {}
        self._rates: dict[str, tuple[float, float]] = {}
        for record in sorted(records, key=lambda record: record.time_us):
            problem, time_us = record.problem, record.time_us
            self._kinds.setdefault(_kind(problem), []).append(record)
            if RULES[problem.op].is_dense and not _sizes_to_pad(problem):
                gb_s, tflop_s = self._rates.get(problem.dtype, (0, 0))
                self._rates[problem.dtype] = (
                    max(gb_s, record.bytes_moved / time_us / 1e3),
                    max(tflop_s, record.flop / time_us / 1e6),
                )

    def much_faster(self, problem: Problem, time_us: float) -> Record | None:
        """The fastest record of another problem that does at least the same work."""
        for record in self._kinds.get(_kind(problem), ()):
            other = record.problem
            if not _is_large_gain(time_us, record.time_us):
                break
            if other.m >= problem.m and other.n >= problem.n and other.k >= problem.k:
                return record
        return None

    def best_rates(self, dtype: str) -> tuple[float | None, float | None]:
        """The GB/s and TFLOP/s that aligned products have reached."""
        gb_s, tflop_s = self._rates.get(dtype, (0, 0))
        return gb_s or None, tflop_s or None


def _faster_shape_advice(entry: Entry, peers: _Peers) -> Advice | None:
    problem = entry.problem
    if not (peer := peers.much_faster(problem, entry.record.time_us)):
        return None
    if not (changes := _changes(problem, peer.problem)):
        return None
    cause = (
        f"{_alignment_cause(problem)} " if _sizes_to_pad(problem) and not _sizes_to_pad(peer.problem) else ""
    )
    action = ", and ".join(changes)
    return Advice(entry, action[0].upper() + action[1:], cause + _comparison(entry, peer), True, peer.time_us)


def _padding_advice(entry: Entry, peers: _Peers) -> Advice | None:
    record, problem = entry.record, entry.problem
    # Where a kernel of ours won, nothing shows that alignment is what holds it back.
    if record.solver not in ("cublaslt", "rewrite", TORCH) or not (names := _sizes_to_pad(problem)):
        return None
    least, best = (padded(problem, row_bytes, names) for row_bytes in (FAST_ROW_BYTES, _BEST_ROW_BYTES))
    rates, (gb_s, tflop_s) = record.calibration, peers.best_rates(problem.dtype)
    if rates:
        gb_s, tflop_s = rates.read_gb_s or gb_s, rates.tflop_s or tflop_s
    growth = least.m * least.n * least.k / (problem.m * problem.n * problem.k)
    estimate = _estimate(record, gb_s, tflop_s, growth)
    evidence = []
    if record.solver == "rewrite" and entry.torch_us and _is_large_gain(entry.torch_us, record.time_us):
        evidence.append(
            f"torch takes {duration(entry.torch_us)}. The winner takes {duration(record.time_us)}, with the "
            "copies that align the rows on each call; a padded product needs none, with or without lt-tuner."
        )
    if estimate:
        evidence.append(_at_best(record, estimate))
    if not evidence:
        return None
    action = f"Pad {_changed_sizes(problem, least)}"
    if best != least:
        action += f", or better to {getattr(best, names[0]) if len(names) == 1 else best.at(best.m).shape}"
    return Advice(entry, action, " ".join([_alignment_cause(problem), *evidence]), False, estimate)


def _tf32_advice(entry: Entry, peers: _Peers) -> Advice | None:
    record, problem = entry.record, entry.problem
    if not RULES[problem.op].is_dense or problem.dtype != "fp32":
        return None
    action, tf32 = "Allow tf32", replace(problem, dtype="tf32", dtype_b="tf32")
    price = "tf32 multiplies on tensor cores, but keeps only 10 of each operand's 23 bits of mantissa."
    if peer := peers.much_faster(tf32, record.time_us):
        measured = not _changes(problem, peer.problem)
        return Advice(entry, action, f"{_comparison(entry, peer)} {price}", measured, peer.time_us)
    if record.flop < _ARITHMETIC_BOUND * record.bytes_moved or record.time_us < _LEAST_TF32_US:
        return None
    gb_s, tflop_s = peers.best_rates("tf32")
    if tflop_s is None:
        evidence = "Arithmetic limits this product, not memory. Search it with --dtype tf32 for a figure."
        return Advice(entry, action, f"{evidence} {price}", False, None)
    estimate = _estimate(record, gb_s, tflop_s)
    if estimate is None:
        return None
    return Advice(entry, action, f"{_at_best(record, estimate)} {price}", False, estimate)


def _estimate(record: Record, gb_s: float | None, tflop_s: float | None, growth: float = 1) -> float | None:
    """The time at these rates, if both are known and it is much less than the record's."""
    floor = floor_of(growth * record.bytes_moved, growth * record.flop, gb_s, tflop_s)
    if floor is None or floor.unmeasured or not _is_large_gain(record.time_us, _LAUNCH_US + floor.time_us):
        return None
    return _LAUNCH_US + floor.time_us


def _is_large_gain(before_us: float, after_us: float) -> bool:
    return before_us >= max(_LARGE_GAIN * after_us, after_us + _LEAST_SAVING_US)


def _kind(problem: Problem) -> Problem:
    return replace(problem, m=1, n=1, k=1, first_m=None, layout="")


def _sizes_to_pad(problem: Problem) -> list[str]:
    """The names of the unaligned sizes, if padding them would let tensor cores take the product."""
    is_dense = RULES[problem.op].is_dense
    if not is_dense or problem.dtype not in _TENSOR_CORE_TYPES or problem.out_dtype not in BITS:
        return []
    return [name for name in "mnk" if name in unaligned_sizes(problem) and getattr(problem, name) > 1]


def _changes(problem: Problem, other: Problem) -> list[str]:
    grown = _changed_sizes(problem, other)
    return [
        *[f"pad {grown}"] * bool(grown),
        *[f"store the operands as {other.layout}"] * (other.layout != problem.layout),
    ]


def _changed_sizes(problem: Problem, other: Problem) -> str:
    names = (name for name in "mnk" if getattr(problem, name) != getattr(other, name))
    return " and ".join(f"{name.upper()} to {getattr(other, name)}" for name in names)


def _alignment_cause(problem: Problem) -> str:
    sizes = " and ".join(f"{name.upper()} = {getattr(problem, name)}" for name in _sizes_to_pad(problem))
    return f"With {sizes}, rows are not aligned to {FAST_ROW_BYTES} bytes, which the fast kernels need."


def _comparison(entry: Entry, peer: Record) -> str:
    return (
        f"{peer.problem.at(peer.problem.m)} does at least as much work in {duration(peer.time_us)}, against "
        f"{duration(entry.record.time_us)}: {ratio(entry.record.time_us / peer.time_us)} as fast."
    )


def _at_best(record: Record, estimate_us: float) -> str:
    return (
        f"At the rates measured on this card it would take about {duration(estimate_us)} at best, against "
        f"{duration(record.time_us)}."
    )
