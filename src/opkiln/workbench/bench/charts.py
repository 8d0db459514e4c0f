"""Lay out charts with two logarithmic axes, which parts.html draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 404, 10, 250
_MOST_TICKS = 6


class Point(NamedTuple):
    x: float
    y: float
    title: str = ""


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    is_joined: bool = True
    is_limit: bool = False


class LogAxis:
    """A logarithmic axis. Calling it turns a value into a coordinate."""

    def __init__(self, name: str, values: Sequence[float], start: int, end: int) -> None:
        self.name, self.ends = name, (start, end)
        self._low = math.floor(math.log10(min(values)))
        self._high = max(math.ceil(math.log10(max(values))), self._low + 1)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return round(self.ends[0] + share * (self.ends[1] - self.ends[0]), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self._high - self._low) / _MOST_TICKS)
        return [(self(10.0**n), _power_of_ten(n)) for n in range(self._low, self._high + 1, step)]


def _power_of_ten(n: int) -> str:
    return f"{10 ** (n % 3)}{['', 'k', 'M', 'G', 'T'][n // 3]}" if 0 <= n < 15 else f"{10.0**n:g}"


@dataclass(frozen=True)
class Chart:
    title: str
    x: LogAxis
    y: LogAxis
    series: Sequence[Series]

    @staticmethod
    def of(title: str, x_name: str, y_name: str, series: Sequence[Series]) -> "Chart":
        points = [point for each in series for point in each.points]
        x = LogAxis(x_name, [point.x for point in points], _LEFT, _RIGHT)
        return Chart(
            title, x, LogAxis(y_name, [point.y for point in points], _BOTTOM, _TOP), series
        )
