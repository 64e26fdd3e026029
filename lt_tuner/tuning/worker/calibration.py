"""Times a plan in a state of the card that a later check can bring about again: rested, and kept cool.

A search's own times are taken under load, where the clock depends on all that ran before.
"""

import time
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

from lt_tuner.problems.limits import DEFAULT_THRESHOLD
from lt_tuner.store.record import Calibration, Record
from lt_tuner.tuning.messages import Candidate
from lt_tuner.tuning.worker import race
from lt_tuner.tuning.worker.evaluate import Evaluator
from lt_tuner.tuning.worker.probe import DeviceProbe
from lt_tuner.tuning.worker.summary import rounded
from lt_tuner.tuning.worker.timing import Sampler

_ROUNDS = (6, 14)  # the least and the most
_BURST_S = 0.1
_CLOCK = "clock"


class Burst(NamedTuple):
    """The times of each candidate, by key, in one place in memory."""

    times: dict[str, list[float]]
    clock_mhz: float


def bursts(
    evaluator: Evaluator,
    probe: DeviceProbe,
    candidates: Sequence[Candidate],
    m: int | None = None,
    effort: int = 1,
) -> list[Burst]:
    """A burst for each of two places in memory, the first candidate's faster first. Empty if it fails."""
    samplers = evaluator.samplers(candidates, in_two_places=True, m=m)
    if (key := candidates[0].key) not in samplers:
        return []
    paced: dict[str, Sampler] = {name: partial(_paced, probe, each) for name, each in samplers.items()}
    probe.rest()
    least, most = (effort * rounds for rounds in _ROUNDS)
    times = race.race({**paced, _CLOCK: probe.clock_mhz}, least, most, time.monotonic() + effort * _BURST_S)
    times = {name: each for name, each in times.items() if float("inf") not in each}  # which failed
    if key not in times:
        return []
    clock_mhz = median(times.pop(_CLOCK))
    places = [Burst({name: each[place::2] for name, each in times.items()}, clock_mhz) for place in (0, 1)]
    return sorted(places, key=lambda burst: median(burst.times[key]))


def calibrated(evaluator: Evaluator, probe: DeviceProbe, record: Record) -> Record:
    """The record with a calibration, from the slower place so that a lucky one raises no alarm later."""
    winner, problem = Candidate(record.solver, record.config), record.problem
    found = bursts(evaluator, probe, [winner], problem.m)
    if not found:
        return record.model_copy(update={"calibration": None})
    read_gb_s, tflop_s = probe.read_gb_s(), probe.tflop_s(evaluator.operation.arithmetic(problem))
    calibration = Calibration(
        rested=rounded(median(found[-1].times[winner.key]) / record.time_us),
        clock_mhz=rounded(found[-1].clock_mhz),
        read_gb_s=read_gb_s and rounded(read_gb_s),
        tflop_s=tflop_s and rounded(tflop_s),
        compute_capability=probe.compute_capability,
    )
    return record.model_copy(update={"calibration": calibration})


def expected_us(record: Record, clock_mhz: float, read_gb_s: float | None) -> float | None:
    """The recorded time, for a rested card with this clock and memory. None if it has no calibration."""
    if (then := record.calibration) is None:
        return None
    rested_us = record.time_us * then.rested
    if not (then.read_gb_s and read_gb_s):
        return rested_us * then.clock_mhz / clock_mhz
    # What moving the bytes takes follows the memory, and the rest follows the clock.
    memory_us = min(rested_us, record.bytes_moved / then.read_gb_s / 1e3)
    return memory_us * then.read_gb_s / read_gb_s + (rested_us - memory_us) * then.clock_mhz / clock_mhz


def has_drifted(stored: Record, fresh: Record) -> bool:
    """Whether the same plan's time has moved so far that the stored one would mislead a check."""
    if stored.after_kernel != fresh.after_kernel:
        return True
    if (now := fresh.calibration) is None:
        return False
    expected = expected_us(stored, now.clock_mhz, now.read_gb_s)
    return expected is None or abs(fresh.time_us * now.rested / expected - 1) > DEFAULT_THRESHOLD


def _paced(probe: DeviceProbe, sampler: Sampler) -> float:
    """Takes a sample and then idles as long, which keeps the card below its power limit."""
    started = time.monotonic()
    sample = sampler()
    probe.pause(time.monotonic() - started)
    return sample
