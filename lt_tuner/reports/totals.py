"""What one card's records add up to."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median, median_low

from lt_tuner.reports.coverage import Coverage
from lt_tuner.reports.entries import Entry

_BAND_EDGES = (1.02, 1.1, 1.25, 1.5, 2, 4)  # a gain under 2% is within the noise
_OFF_THE_SCALE = 5


class Totals:
    def __init__(self, entries: Sequence[Entry], coverage: Coverage | None) -> None:
        self.wrong = [each for each in entries if each.torch_is_wrong]
        self.gains = [each.gain for each in entries if each.gain]
        # Not a mean, which one problem where torch is thousands of times slower would decide.
        self.median_gain = median_low(self.gains) if self.gains else None
        self.faster = sum(gain >= _BAND_EDGES[0] for gain in self.gains)

        compared = sorted((each for each in entries if each.torch_us), key=lambda each: -(each.saved_us or 0))
        self.back_to_back = sum(not each.record.after_kernel for each in compared)
        self.savers = [each for each in compared if (each.saved_us or 0) > 0]
        self.saved_us = sum(each.saved_us or 0 for each in compared)
        # Where torch is wrong or has no such operation, the winner's time counts on both sides.
        self.before_us = sum(each.calls * (each.torch_us or each.record.time_us) for each in entries)

        # Stored counts may come from unrelated searches, so only a workload's counts add up to a program.
        self.tuned_gain = self.workload_gain = None
        if coverage and coverage.has_counts and any(each.calls for each in compared):
            after_us = sum(each.calls * each.record.time_us for each in entries)
            self.tuned_gain, missing = self.before_us / after_us, coverage.missing_share
            self.workload_gain = 1 / (missing + (1 - missing) / self.tuned_gain)

        self.shares_of_limit = [each.share_of_limit for each in entries if each.share_of_limit is not None]
        self.median_share = median(self.shares_of_limit) if self.shares_of_limit else None
        self.lacking_a_rate = sum(bool(each.floor and each.floor.unmeasured) for each in entries)

        # The intervals that came out of one search each carry a copy of its effort.
        efforts = {_search_of(each): each.record.effort for each in entries}.values()
        self.tried = sum(effort.tried for effort in efforts)
        self.rejected = sum((Counter(effort.rejected) for effort in efforts), Counter[str]())

    @property
    def gain_bands(self) -> dict[str, int]:
        inner = [f"{low}\N{EN DASH}{high}" for low, high in pairwise(_BAND_EDGES)]
        names = [f"< {_BAND_EDGES[0]}×", *inner, f"≥ {_BAND_EDGES[-1]}×"]
        bands = Counter(bisect_right(_BAND_EDGES, gain) for gain in self.gains)
        return {name: bands[index] for index, name in enumerate(names)}

    @property
    def savings_scale_us(self) -> float:
        """The saving that fills a bar. One enormous saving runs off the scale, and flattens no other."""
        first, second, *_ = [*(each.saved_us or 0 for each in self.savers), 0, 0]
        return 1.25 * second if first > _OFF_THE_SCALE * second > 0 else first


def _search_of(entry: Entry) -> object:
    problem, interval = entry.problem, entry.record.interval
    return (problem.at(interval.searched_at), problem.batch_invariant) if interval else problem
