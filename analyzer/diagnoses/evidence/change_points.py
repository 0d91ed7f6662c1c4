"""The one search for change points, behind jumps, episodes, and the onsets of drifts and leaks.

It cuts a series into the level or sloping straight pieces that leave the least squared error,
where each cut and each slope has to pay for itself against the noise (optimal partitioning).
"""

import math
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import polars as pl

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
    lines = _lines(points, noise)
    # For each place: the best score of any pieces up to it, and the line that is the last of them.
    scores, last = [0.0, *[-math.inf] * len(points)], {}
    by_stop = lines.with_row_index().group_by("stop", maintain_order=True)
    for stop, row, gains in by_stop.agg(pl.first("index"), "gain").rows():
        options = list(map(add, scores, gains))  # one for each start
        scores[stop] = max(options)
        last[stop] = row + options.index(scores[stop])
    found, stop = [], max(last, default=0)
    while stop:
        found.append(Piece(*lines.row(last[stop])[:4]))
        stop = found[-1].start
    return found[::-1]


def _lines(points: Sequence[float], noise: Sequence[float]) -> pl.DataFrame:
    """Every possible piece, by its stop and start, with the error it removes less its price."""
    given = pl.DataFrame({"y": points, "noise": noise}).cast(pl.Float64).with_row_index("x")
    x, y = pl.col("x").cast(pl.Float64), pl.col("y")
    terms = {"weight": pl.lit(1), "x": x, "xx": x * x, "y": y, "xy": x * y}
    # Running sums give the weighted least-squares line through any stretch at once.
    sums = given.select(**{n: (t / pl.col("noise") ** 2).cum_sum() for n, t in terms.items()})
    sums = pl.concat([sums.head(1) * 0, sums]).with_row_index("stop").cast({"stop": pl.Int64})
    start, stop = pl.col("stop_right"), pl.col("stop")
    pairs = sums.join(sums, how="cross", maintain_order="left_right")
    weight, x, xx, y, xy = (pl.col(name) - pl.col(f"{name}_right") for name in terms)
    moment, price = xy - x * y / weight, limits.STANDARD_ERRORS**2
    slope = (moment / (xx - x * x / weight)).fill_nan(0)
    # A slope is one more number, where a cut is two: its place and its level.
    slopes = (stop - start >= 2 * SHORTEST) & (slope * moment > price / 2) & slope.is_finite()
    pairs = pairs.filter(stop - start >= SHORTEST).with_columns(slope=pl.when(slopes).then(slope))
    slope = pl.col("slope")
    first, last = (
        y / weight + slope.fill_null(0) * (at - 0.5 - x / weight) for at in (start, stop)
    )
    gain = y * y / weight + (slope * moment - price / 2).fill_null(0) - price
    return pairs.select(start=start, stop=stop, first=first, last=last, gain=gain)


def onset(before: Piece, rising: Piece) -> float:
    """Where a slope leaves the level before it. The cut itself can lie anywhere near the bend."""
    length = rising.stop - rising.start
    shift = length * (before.last - rising.first) / rising.rise
    near = before.start < rising.start + shift and abs(shift) < length / 2
    return rising.start + shift if near else rising.start
