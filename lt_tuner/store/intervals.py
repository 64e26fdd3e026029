"""Reads a range of M off a record's key, so that a file is indexed without validating its records."""

import re
from typing import NamedTuple

from lt_tuner.problems import Problem
from lt_tuner.problems.limits import MAX_RANGE_M

_KEY = re.compile(r"(\S+) (\d{1,5})-(\d{1,5})(x.*?)( batch_invariant)?")


class Interval(NamedTuple):
    key: str
    family: str  # the key without M, and whether or not it is batch-invariant
    rows: range
    batch_invariant: bool

    def gives_way_to(self, new: "Interval") -> bool:
        """Whether `new` replaces this interval. A family has one batch-invariant range, as two may differ."""
        if (self.family, self.batch_invariant) != (new.family, new.batch_invariant):
            return False
        return self.batch_invariant or (self.rows[0] in new.rows and self.rows[-1] in new.rows)


def interval_of(key: str) -> Interval | None:
    match = _KEY.fullmatch(key)
    if match is None or not int(match[2]) <= int(match[3]) <= MAX_RANGE_M:
        return None
    return Interval(key, f"{match[1]} {match[4]}", range(int(match[2]), int(match[3]) + 1), bool(match[5]))


def family_of(problem: Problem) -> str:
    interval = interval_of(problem.between(1, 1).key)
    assert interval is not None
    return interval.family
