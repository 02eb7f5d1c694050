"""A plot of expected against actual values, as inline SVG."""

from __future__ import annotations

import itertools
import math
from html import escape
from typing import Callable, Iterator, Optional, Sequence

Values = Sequence[Optional[float]]

_WIDTH, _HEIGHT = 640, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 92, 620, 48, 222
# Dashes as well as colour tell the two apart, and let both show where they coincide.
_STYLES = ('stroke="#1f6feb" stroke-width="3"', 'stroke="#d1242f" stroke-width="2" stroke-dasharray="5 4"')


def plot_svg(
    steps: Sequence[int],
    expected: Values,
    actual: Values,
    *,
    title: str,
    marked_step: int | None = None,
    labels: tuple[str, str] = ("expected", "actual"),
) -> str:
    """Two lines over `steps`, with a vertical rule at `marked_step`. None and non-finite values are gaps."""
    finite = [value for value in map(_finite, [*expected, *actual]) if value is not None]
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    first, last = min(steps, default=0), max(steps, default=0)
    x_of, y_of = _scale(first, last, _LEFT, _RIGHT), _scale(low, high, _BOTTOM, _TOP)
    parts = [_text(_LEFT, 16, title, "start"), _text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "step")]
    for value, label in _value_ticks(low, high):
        parts += [_line(_LEFT, y_of(value), _RIGHT, y_of(value)), _text(_LEFT - 8, y_of(value) + 4, label, "end")]
    for step in sorted({first + (last - first) * quarter // 4 for quarter in range(5)}):
        parts.append(_text(x_of(step), _BOTTOM + 18, str(step)))
    if marked_step is not None and first <= marked_step <= last:
        parts.append(_line(x_of(marked_step), _TOP, x_of(marked_step), _BOTTOM, 'stroke="#bf8700" stroke-width="2"'))
    for position, (values, label, style) in enumerate(zip((expected, actual), labels, _STYLES)):
        left = _LEFT + 200 * position
        parts += [_line(left, 32, left + 24, 32, style), _text(left + 30, 36, label, "start")]
        for run in _unbroken_runs(steps, values):
            points = [f"{x_of(step):.1f},{y_of(value):.1f}" for step, value in run]
            # A lone point is drawn as a line of no length, which its round cap makes a dot.
            drawn = " ".join(points if len(points) > 1 else points * 2)
            parts.append(f'<polyline points="{drawn}" fill="none" stroke-linecap="round" {style}/>')
    return (
        f'<svg class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}" '
        f'font-size="12" fill="currentColor">{"".join(parts)}</svg>'
    )


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _unbroken_runs(steps: Sequence[int], values: Values) -> Iterator[list[tuple[int, float]]]:
    for is_gap, run in itertools.groupby(zip(steps, map(_finite, values)), key=lambda point: point[1] is None):
        if not is_gap:
            yield [(step, value) for step, value in run if value is not None]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    # Halves, because a run that blows up can span more than the largest float.
    span = high / 2 - low / 2
    return lambda value: start + (end - start) * ((value / 2 - low / 2) / span if span else 0.5)


def _value_ticks(low: float, high: float) -> list[tuple[float, str]]:
    """The ends and the middle, with as many digits as tell them apart."""
    values = sorted({low, low / 2 + high / 2, high})
    digits = next((n for n in range(3, 9) if len({f"{value:.{n}g}" for value in values}) == len(values)), 9)
    return [(value, f"{value:.{digits}g}") for value in values]


def _line(x1: float, y1: float, x2: float, y2: float, style: str = 'stroke="#8886"') -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {style}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
