"""Writes metrics in Prometheus's text format.

prometheus_client would take two locks for each token that is observed, and several microseconds for
each of the thousands of series in a scrape. Gateways scrape twenty times a second.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Literal


def header(name: str, kind: Literal["counter", "gauge", "histogram"], text: str) -> str:
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n"


def format_labels(**labels: str | int) -> str:
    """No value needs escaping, since all are our own ids, words and numbers."""
    return ",".join(f'{name}="{value}"' for name, value in sorted(labels.items()))


def sample(name: str, labels: str, value: float) -> str:
    return f"{name}{{{labels}}} {float(value)}\n"


def histogram_samples(
    name: str,
    labels: str,
    bounds: Sequence[float],
    counts: Iterable[float],
    total: float,
) -> str:
    """`counts` has each bucket's own count, and then the count above the last bound."""
    cumulative = list(accumulate(counts))
    lines = [
        sample(f"{name}_bucket", f'le="{bound}",{labels}', count)
        for bound, count in zip([*map(float, bounds), "+Inf"], cumulative, strict=True)
    ]
    lines.append(sample(f"{name}_count", labels, cumulative[-1]))
    lines.append(sample(f"{name}_sum", labels, total))
    return "".join(lines)


class Histogram:
    def __init__(self, name: str, text: str, labels: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._header = header(name, "histogram", text)
        self._labels = labels
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._rendered = ""  # empty if it is out of date

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._rendered = ""

    def render(self) -> str:
        if not self._rendered:
            samples = histogram_samples(self._name, self._labels, self._bounds, self._counts, self._sum)
            self._rendered = self._header + samples
        return self._rendered


class Count:
    def __init__(self) -> None:
        self.value = 0

    def inc(self) -> None:
        self.value += 1
