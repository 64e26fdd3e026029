"""Draws the suite's gains as an SVG bar chart, for the README."""

import math
from html import escape
from statistics import geometric_mean

from lt_tuner.reports.text import one_line
from lt_tuner.reports.units import ratio
from lt_tuner.store.locations import PathLike
from lt_tuner.store.output_file import write_text

_WIDTH, _MARGIN, _TOP, _ROW, _BAR = 800, 16, 92, 19, 12
_CHARACTER = 6.8  # the usual width of one, at 12px
_LONGEST_NAME = 60
_GAIN_COLUMN = 58

# GitHub's theme need not be the browser's, so the chart brings its own background.
_STYLE = (
    "svg{font:12px system-ui,sans-serif}"
    ".back{fill:#fff;stroke:#d1d9e0}text{fill:#1f2328}.soft{fill:#59636e}"
    ".grid{stroke:#e4e8ec}.mean{stroke:#59636e;stroke-dasharray:3 3}"
    "@media(prefers-color-scheme:dark){"
    ".back{fill:#0d1117;stroke:#3d444d}text{fill:#e6edf3}.soft{fill:#9198a1}"
    ".grid{stroke:#262c36}.mean{stroke:#9198a1}}"
)
_COLOURS = {"cublaslt": "#4c84e0", "gemv": "#1fa883", "rewrite": "#e08a2b", "torch": "#8b949e"}
_SPARE_COLOURS = ("#a873e0", "#dd6699", "#b5a62a")


def write_gains(path: PathLike, title: str, rows: list[tuple[str, float, str]]) -> None:
    """Each row is a problem's name, its gain over torch, and the kind of its plan. The best comes first."""
    if not rows or not all(0 < gain < math.inf for _, gain, _ in rows):
        raise ValueError("a chart needs at least one row, and a positive gain in each")
    rows = sorted(rows, key=lambda row: (-row[1], row))
    gains, colours = [gain for _, gain, _ in rows], _colours({kind for _, _, kind in rows})
    mean, bottom = geometric_mean(gains), _TOP + _ROW * len(rows)
    left = round(_MARGIN + _CHARACTER * max(len(_shortened(name)) for name, _, _ in rows))
    # Bars start at torch's speed and the scale is logarithmic, so that a loss mirrors an equal gain.
    low, high = min(1, gains[-1]), max(1.25, gains[0])
    origin = left + _GAIN_COLUMN + 10
    scale = (_WIDTH - 2 * _MARGIN - origin) / math.log(high / low)

    def x(gain: float) -> float:
        return round(origin + scale * math.log(gain / low), 1)

    parts = [
        f'<rect class="back" x=".5" y=".5" width="{_WIDTH - 1}" height="{bottom + 33}" rx="6"/>',
        _text(_MARGIN, 28, title, 'font-size="15" font-weight="600"'),
        *_legend(colours),
        _text(_MARGIN, bottom + 20, "gain over torch, log scale", 'class="soft"'),
    ]
    for tick in _ticks(low, high):
        parts.append(f'<path class="grid" d="M{x(tick)} {_TOP - 4}V{bottom + 4}"/>')
        if x(tick) > 190:  # clear of the axis's name
            parts.append(_text(x(tick), bottom + 20, f"{tick:g}×", 'class="soft" text-anchor="middle"'))
    parts += [
        f'<path class="mean" d="M{x(mean)} {_TOP - 10}V{bottom + 4}"/>',
        _text(min(x(mean), _WIDTH - 175), _TOP - 15, f"geometric mean {ratio(mean)}", 'font-weight="600"'),
    ]
    for index, (name, gain, kind) in enumerate(rows):
        y, start, width = _TOP + _ROW * index + 3, min(x(1), x(gain)), max(abs(x(gain) - x(1)), 2)
        parts += [
            _text(left, y + 10, _shortened(name), 'text-anchor="end"'),
            f'<rect x="{start}" y="{y}" width="{width:.1f}" height="{_BAR}" rx="1" fill="{colours[kind]}"/>',
            _text(left + _GAIN_COLUMN, y + 10, ratio(gain), 'font-weight="600" text-anchor="end"'),
        ]
    size = f'width="{_WIDTH}" height="{bottom + 34}" viewBox="0 0 {_WIDTH} {bottom + 34}"'
    head = [f"<title>{escape(one_line(title))}</title>", f"<style>{_STYLE}</style>"]
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">', *head, *parts, "</svg>\n"]
    write_text(path, "\n".join(lines))


def _colours(kinds: set[str]) -> dict[str, str]:
    others = sorted(kinds - _COLOURS.keys())
    spare = {kind: _SPARE_COLOURS[index % len(_SPARE_COLOURS)] for index, kind in enumerate(others)}
    return {kind: colour for kind, colour in _COLOURS.items() if kind in kinds} | spare


def _legend(colours: dict[str, str]) -> list[str]:
    parts, x = [_text(_MARGIN, 51, "winning plan:", 'class="soft"')], _MARGIN + 90.0
    for kind, colour in colours.items():
        parts.append(f'<rect x="{x:.0f}" y="42" width="10" height="10" rx="2" fill="{colour}"/>')
        parts.append(_text(x + 15, 51, kind, 'class="soft"'))
        x += 32 + _CHARACTER * len(kind)
    return parts


def _ticks(low: float, high: float) -> list[float]:
    if high / low <= 8:
        return [tick for tick in (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 8) if low <= tick <= high]
    base = 2 if high / low <= 256 else 10
    powers = range(math.ceil(math.log(low, base)), math.floor(math.log(high, base)) + 1)
    return [base**power for power in powers]


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(one_line(text))}</text>'
