"""Keeps a histogram of a worker's step times among its counters, which every report carries."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping

BUCKETS_S = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.02,
    0.04,
    0.08,
    0.15,
    0.3,
    0.6,
    1,
    2.5,
    5,
    10,
    20,
    40,
    80,
    160,
    640,
)


def observe(counters: Counter[str], seconds: float) -> None:
    counters[f"steps_in_bucket_{bisect_left(BUCKETS_S, seconds)}"] += 1
    counters["step_microseconds"] += round(seconds * 1e6)


def bucket_counts(counters: Mapping[str, float]) -> list[float]:
    return [counters.get(f"steps_in_bucket_{index}", 0) for index in range(len(BUCKETS_S) + 1)]


def total_seconds(counters: Mapping[str, float]) -> float:
    return counters.get("step_microseconds", 0) / 1e6
