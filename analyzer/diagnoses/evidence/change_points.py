"""The one search for change points, behind jumps, episodes, and the onsets of drifts and leaks.

It cuts a series into the level or sloping straight pieces that leave the least squared error,
where each cut and each slope has to pay for itself against the noise (optimal partitioning).
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from traceml.analyzer import thresholds as limits

# The search takes time with the square of the points, so callers merge longer series to this many.
MOST_POINTS = 240
SHORTEST = limits.REPEATS  # points in a level piece; a slope takes twice as many


class Piece(NamedTuple):
    """The points from `start` up to `stop`, and their fitted value at either end."""

    start: int
    stop: int
    first: float
    last: float

    @property
    def rise(self) -> float:
        return self.last - self.first


def pieces(points: Sequence[float], noise: Sequence[float]) -> list[Piece]:
    """`noise` is the standard deviation of each point."""
    # Running sums give the weighted least-squares line through any stretch in constant time.
    terms = [
        [term / deviation**2 for term in (1, x, x * x, y, x * y)]
        for x, (y, deviation) in enumerate(zip(points, noise, strict=True))
    ]
    ones, xs, xxs, ys, xys = ([0.0, *accumulate(column)] for column in zip(*terms, strict=True))
    price = limits.STANDARD_ERRORS**2
    # For each place: the squared error that the best pieces up to it remove, less their price,
    # and the start, intercept and slope of the last of them.
    best = {0: (0.0, 0, 0.0, 0.0)}
    for stop in range(SHORTEST, len(points) + 1):
        options = []
        for start, (earlier, _, _, _) in best.items():
            if stop - start < SHORTEST:
                break
            weight, x, y = ones[stop] - ones[start], xs[stop] - xs[start], ys[stop] - ys[start]
            spread = xxs[stop] - xxs[start] - x * x / weight
            moment = xys[stop] - xys[start] - x * y / weight
            slope = moment / spread if stop - start >= 2 * SHORTEST and spread > 0 else 0.0
            # A slope is one more number, where a cut is two: its place and its level.
            if (gain := slope * moment - price / 2) <= 0:
                gain = slope = 0.0
            score = earlier + y * y / weight + gain - price
            options.append((score, start, (y - slope * x) / weight, slope))
        best[stop] = max(options)
    found, stop = [], max(best)
    while stop:
        _, start, at_zero, slope = best[stop]
        found.append(Piece(start, stop, *(at_zero + slope * (x - 0.5) for x in (start, stop))))
        stop = start
    return found[::-1]


def onset(before: Piece, rising: Piece) -> float:
    """Where a slope leaves the level before it. The cut itself can lie anywhere near the bend."""
    length = rising.stop - rising.start
    shift = length * (before.last - rising.first) / rising.rise
    near = before.start < rising.start + shift and abs(shift) < length / 2
    return rising.start + shift if near else rising.start
