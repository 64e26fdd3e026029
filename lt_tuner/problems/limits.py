"""Sizes and times that bound a search."""

MAX_SIZE = 2**31 - 1
DEFAULT_BUDGET_S = 8.0
