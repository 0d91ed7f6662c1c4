"""Finds where a series of step times jumps, or rises for a while.

This only proposes changes, from the shape of the series. The rule weighs each of them.
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import median

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.stalls import floor

_MOST_POINTS = 500
_MOST_SHAPES = 4
_SAME_EDGE = 1
_SHORTEST = limits.SHORTEST_LEVEL
# Points are logarithms.
_RISE = limits.SLACK * math.log1p(limits.MIN_CHANGE)


@dataclass(frozen=True)
class Change:
    """Rows `after` are slower than rows `before`."""

    cause: str
    before: range
    after: range


@dataclass(frozen=True, order=True)
class _Edge:
    at: int
    rise: float
    reach: int  # points on either side that show it


class _Fits:
    """Least-squares fits to any stretch of the points, in constant time."""

    def __init__(self, points: list[float]) -> None:
        self.sums = [0.0, *accumulate(points)]
        self.squares = [0.0, *accumulate(point * point for point in points)]
        self.moments = [0.0, *accumulate(x * point for x, point in enumerate(points))]

    def mean(self, start: int, stop: int) -> float:
        return (self.sums[stop] - self.sums[start]) / (stop - start)

    def levels(self, *bounds: int) -> float:
        """The squared error of one level between each two bounds."""
        error = self.squares[bounds[-1]] - self.squares[bounds[0]]
        for start, stop in pairwise(bounds):
            error -= (self.sums[stop] - self.sums[start]) ** 2 / (stop - start)
        return max(error, 0.0)

    def line(self, start: int, stop: int) -> float:
        """The squared error of a straight line."""
        count, total = stop - start, self.sums[stop] - self.sums[start]
        moment = self.moments[stop] - self.moments[start] - total * (start + stop - 1) / 2
        return self.levels(start, stop) - moment**2 / (count * (count**2 - 1) / 12)

    def edge(self, at: int, reach: int) -> _Edge:
        return _Edge(at, self.mean(at, at + reach) - self.mean(at - reach, at), reach)


def find_changes(ms: pl.Series) -> list[Change]:
    """The jumps and episodes in `ms`, in order."""
    period, index = rhythm(ms), pl.int_range(pl.len())
    rounds = ms.to_frame("ms").group_by(round=index // period, maintain_order=True).mean()
    size = math.ceil(len(rounds) / _MOST_POINTS)
    value = pl.col("ms").clip(lower_bound=1e-6).log()
    # The second floor, upside down, removes dips such as the short last batch of an epoch.
    smooth = rounds.select(point=-floor(-floor(value)), bin=index // size)
    points = smooth.group_by("bin", maintain_order=True).agg(pl.median("point"))["point"].to_list()
    # Two apart, so that alternating short and long steps are no noise.
    jitter = rounds.select(value.diff(2).abs().median()).item() or 0.0
    found = _crisp_edges(points, jitter / math.sqrt(size))
    edges = list(found)
    for _ in range(_MOST_SHAPES):
        for edge in found:
            points[edge.at :] = [point - edge.rise for point in points[edge.at :]]
        edges += (found := _best_shape(points))
        if not found:
            break
    size *= period

    def rows(stretch: range) -> range:
        return range(stretch.start * size, min(stretch.stop * size, len(ms)))

    changes = [Change(c.cause, rows(c.before), rows(c.after)) for c in _pair(edges, len(points))]
    return [_sharpen(ms, change, size, period) for change in changes]


def rhythm(ms: pl.Series) -> int:
    """After how many rows short and long steps repeat, as under accumulation; 1 if they do not."""
    periods = range(1, min(limits.LONGEST_RHYTHM, len(ms) // (2 * _SHORTEST)) + 1)
    moves = (pl.col("ms").diff(n).abs().quantile(0.75).alias(str(n)) for n in periods)
    unrest = ms.to_frame("ms").select(moves).row(0)
    calm = (n for n in periods if unrest[n - 1] < limits.RHYTHM_FITS * unrest[0])
    return next(calm, 1)


def _crisp_edges(points: list[float], noise: float) -> list[_Edge]:
    fits = _Fits(points)
    edges: list[_Edge] = []
    for at in range(_SHORTEST, len(points) - _SHORTEST + 1):
        edge = fits.edge(at, _SHORTEST)
        if abs(edge.rise) >= max(_RISE, limits.CRISP_EDGE * noise):
            error = fits.levels(at - _SHORTEST, at, at + _SHORTEST)
            if abs(edge.rise) >= limits.CRISP_EDGE * math.sqrt(error / (2 * _SHORTEST)):
                # An edge inside a point shows on both sides of it.
                if edges and at - edges[-1].at <= _SAME_EDGE:
                    edge = max(edges.pop(), edge, key=lambda edge: abs(edge.rise))
                edges.append(edge)
    return edges


def _best_shape(points: list[float]) -> list[_Edge]:
    """The edges of the one jump or episode that explains the points better than a slope does."""
    fits, count = _Fits(points), len(points)
    places = range(_SHORTEST, count - _SHORTEST + 1)
    jump_error, at = min((fits.levels(0, at, count), at) for at in places)
    start, stop = _highest_stretch(points)
    if start in places and stop in places and stop - start >= _SHORTEST:
        rise = fits.mean(start, stop) - fits.mean(0, start)
        fall = fits.mean(stop, count) - fits.mean(start, stop)
        simpler = min(jump_error, fits.line(0, count))
        if rise >= _RISE and fits.levels(0, start, stop, count) < limits.EPISODE_FITS * simpler:
            return [_Edge(start, rise, start), _Edge(stop, fall, count - stop)]
    reach = min(at, count - at)
    edge, around = fits.edge(at, reach), (at - reach, at, at + reach)
    sharp = fits.levels(*around) < limits.JUMP_FITS * fits.line(at - reach, at + reach)
    return [edge] if sharp and abs(edge.rise) >= _RISE and not _is_ramp(fits, edge) else []


def _is_ramp(fits: _Fits, edge: _Edge) -> bool:
    """Whether clearly less than half of an edge's height lies close to it."""
    noise = math.sqrt(fits.levels(edge.at - edge.reach, edge.at, edge.at + edge.reach) / edge.reach)
    return any(
        abs(fits.edge(edge.at, near).rise) + limits.RAMP_ERRORS * noise / math.sqrt(near)
        < abs(edge.rise) / 2
        for near in (_SHORTEST, max(edge.reach // 8, _SHORTEST))
    )


def _highest_stretch(points: list[float]) -> tuple[int, int]:
    ordered = sorted(points)
    halfway = (ordered[len(points) // 4] + ordered[-_SHORTEST]) / 2
    best, start, total = (0.0, 0, 0), 0, 0.0
    for index, point in enumerate(points):
        total += point - halfway
        if total <= 0:
            start, total = index + 1, 0.0
        best = max(best, (total, start, index + 1))
    return best[1:]


def _merged(edges: list[_Edge]) -> list[_Edge]:
    """The edges in order. One that lies next to an earlier find only corrects its height."""
    merged: list[_Edge] = []
    for edge in edges:
        near = [i for i, known in enumerate(merged) if abs(known.at - edge.at) <= _SAME_EDGE]
        if near:
            merged[near[0]] = replace(merged[near[0]], rise=merged[near[0]].rise + edge.rise)
        else:
            merged.append(edge)
    return sorted(merged)


def _pair(edges: list[_Edge], count: int) -> list[Change]:
    """Tell the rises that last from those that fall again."""
    edges = _merged(edges)
    changes, done, dip = [], 0, 0.0
    bounds = [0, *(edge.at for edge in edges), count]
    for index, edge in enumerate(edges):
        previous, following = bounds[index], bounds[index + 2]
        if edge.at <= done:
            continue
        # The end of a short fast spell is no slowdown.
        rise = edge.rise + (dip if edge.at - previous < count / 5 else 0.0)
        dip = min(edge.rise, 0.0)
        if rise < _RISE:
            continue
        before = range(max(edge.at - edge.reach, previous), edge.at)
        left = accumulate(later.rise for later in edges[index:])
        ends = (
            e.at for e, up in zip(edges[index:], left, strict=True) if up < limits.RECOVERED * rise
        )
        if end := next(ends, None):
            changes.append(Change("episode", before, range(edge.at, end)))
            done = end
        else:
            after = range(edge.at, min(edge.at + edge.reach, following))
            changes.append(Change("step_change", before, after))
    return changes


def _sharpen(ms: pl.Series, change: Change, size: int, period: int) -> Change:
    """Move a change's onset to the very row, which smoothing and binning have blurred."""
    before, after = change.before, change.after
    # Both begin at a multiple of the period, and each place in it has levels of its own.
    lows, highs = (
        [median(ms[rows.start + place : rows.stop : size]) for place in range(period)]
        for rows in (before, after)
    )
    start = max(after.start - 2 * size - 3, before.start + 1)
    sums = [0.0]
    for row, value in enumerate(ms[start : min(after.start + 2 * size + 3, after.stop - 1)], start):
        low, high = lows[row % period], highs[row % period]
        sums.append(sums[-1] + (min(max(value, low), high) - (low + high) / 2) * (high > low))
    onset = start + min(range(len(sums)), key=lambda i: (sums[i], abs(start + i - after.start)))
    return Change(change.cause, range(before.start, onset), range(onset, after.stop))
