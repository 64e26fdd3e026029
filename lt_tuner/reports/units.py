"""Figures as people read them. One that is missing becomes a dash."""

MISSING = "\N{EN DASH}"

_TIME_UNITS = ((3.6e9, "h"), (6e7, "min"), (1e6, "s"), (1e3, "ms"))


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return MISSING
    size, unit = next((each for each in _TIME_UNITS if abs(microseconds) >= each[0]), (1, "µs"))
    return f"{three_digits(microseconds / size)}\N{NO-BREAK SPACE}{unit}"


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{three_digits(value)}×"


def three_digits(value: float) -> str:
    decimals = 0 if abs(value) >= 99.95 or not value else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f}"


def count(value: float) -> str:
    # An interval's share of a range's calls may be a small fraction.
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
