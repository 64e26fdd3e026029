"""Sizes and times that bound a search, a check and an audit."""

MAX_SIZE = 2**31 - 1
MAX_SCAN_ELEMENTS = 2**40
MAX_EXPERTS, MAX_TOP_K, MAX_GROUPED_SIZE = 4096, 64, 2**24
MAX_RANGE_M = 16_384
DEFAULT_BUDGET_S = 8.0
DEFAULT_MODEL_BUDGET_S = 5.0  # a model brings many problems
DEFAULT_THRESHOLD = 0.08  # by which a plan must have slowed, for a check to say so
MAX_AUDITED = 200_000
MAX_NAMED_MISSES = 16_384  # in one process; later problems are only counted
