"""Finds where a series of step times jumps, drifts or rises for a while.

This only proposes changes, from the shape of the series. The rule weighs each of them.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, groupby
from statistics import fmean, linear_regression, median

import polars as pl

from traceml.analyzer.diagnoses import thresholds as limits
from traceml.analyzer.diagnoses.stalls import floor

_MOST_POINTS = 500
# A level lasts for this much of the run at least, so that a few odd steps make none.
_SHORTEST_SHARE = 0.01
# A split has to explain this many variances of the noise, which is never taken as lower than this.
_SIGNIFICANCE = 12.0
_LEAST_NOISE = 0.01
# An edge is a jump if two levels fit it this much better than a slope: close up, or from afar.
_SHARP_NEAR, _SHARP_FAR = 0.4, 0.7
_NEAR_POINTS = 12
# Levels are logarithms. Candidates get some slack, because the floor is not the mean.
_RISE = 0.8 * math.log1p(limits.MIN_CHANGE)


@dataclass(frozen=True)
class Change:
    """Rows `after` are slower than rows `before`."""

    cause: str
    before: range
    after: range


@dataclass(frozen=True)
class _Level:
    start: int
    stop: int
    value: float


def find_changes(ms: pl.Series) -> list[Change]:
    """The jumps and episodes in `ms`, in order."""
    size = math.ceil(len(ms) / _MOST_POINTS)
    value = pl.col("ms").clip(lower_bound=1e-6).log()
    frame = ms.to_frame("ms")
    # The second floor, upside down, removes dips such as the short last batch of an epoch.
    smooth = frame.select(point=-floor(-floor(value)), bin=pl.int_range(pl.len()) // size)
    points = smooth.group_by("bin", maintain_order=True).agg(pl.median("point"))["point"].to_list()
    # Two apart, so that alternating short and long steps are no noise.
    jitter = frame.select(value.diff(2).abs().median()).item() or 0.0
    levels = _split(points, max(jitter / math.sqrt(size), _LEAST_NOISE))

    def rows(start: int, stop: int) -> range:
        return range(start * size, min(stop * size, len(ms)))

    # The first few steps are no baseline, and neither is a short dip.
    first = next((i for i, level in enumerate(levels) if level.stop > 1.5 * limits.STALL_WIDTH), 0)
    levels = levels[first:]
    long = [level.value for level in levels if level.stop - level.start >= len(points) / 5]
    base = min([levels[0].value, *long])
    lows = list(accumulate((level.value for level in reversed(levels)), min))[::-1]
    lasting = [max(low, base) for low in lows]

    changes = []
    for index in range(1, len(levels)):
        old, new = levels[index - 1], levels[index]
        rise = new.value - old.value
        kept = lasting[index] - max(lasting[index - 1], old.value)
        if rise >= _RISE and kept >= rise / 2 and _is_sharp(points, old, new):
            changes.append(
                Change("step_change", rows(old.start, old.stop), rows(new.start, new.stop))
            )
    index = 0
    above = [level.value - low >= _RISE for level, low in zip(levels, lasting, strict=True)]
    for raised, group in groupby(above):
        stop = index + len(list(group))
        if raised and index > 0 and levels[index].value - levels[index - 1].value >= _RISE / 2:
            before = rows(levels[index - 1].start, levels[index - 1].stop)
            changes.append(
                Change("episode", before, rows(levels[index].start, levels[stop - 1].stop))
            )
        index = stop
    return sorted((_sharpen(ms, change, size) for change in changes), key=lambda c: c.after.start)


def _split(points: list[float], noise: float) -> list[_Level]:
    """Constant levels that fit `points`, by splitting each stretch where that helps most."""
    sums = [0.0, *accumulate(points)]
    shortest = max(limits.STALL_WIDTH, round(_SHORTEST_SHARE * len(points)))
    levels, stretches = [], [(0, len(points))]
    while stretches:
        start, stop = stretches.pop()
        count = stop - start
        mean = (sums[stop] - sums[start]) / count
        gains = (
            ((sums[at] - sums[start] - mean * (at - start)) ** 2 / ((at - start) * (stop - at)), at)
            for at in range(start + shortest, stop - shortest + 1)
        )
        gain, at = max(gains, default=(0.0, start))
        if gain * count > _SIGNIFICANCE * noise**2:
            stretches += [(at, stop), (start, at)]
        else:
            levels.append(_Level(start, stop, median(points[start:stop])))
    return levels


def _is_sharp(points: list[float], old: _Level, new: _Level) -> bool:
    at = new.start
    near = min(_NEAR_POINTS, at, len(points) - at)
    far = min(old.stop - old.start, new.stop - new.start)
    for reach, ratio in ((near, _SHARP_NEAR), (far, _SHARP_FAR if far > 2 * near else 0.0)):
        before, after = points[at - reach : at], points[at : at + reach]
        means = fmean(before), fmean(after)
        steps = sum((p - means[0]) ** 2 for p in before) + sum((p - means[1]) ** 2 for p in after)
        slope, offset = linear_regression(range(2 * reach), before + after)
        line = sum((p - offset - slope * x) ** 2 for x, p in enumerate(before + after))
        if steps < ratio * line and means[1] - means[0] >= (new.value - old.value) / 2:
            return True
    return False


def _sharpen(ms: pl.Series, change: Change, size: int) -> Change:
    """Move a change's onset to the very row, which smoothing and binning have blurred."""
    before, after = change.before, change.after
    low, high = (median(ms[rows.start : rows.stop : size]) for rows in (before, after))
    start = max(after.start - size - 2, before.start + 1)
    near = ms[start : min(after.start + size + 2, after.stop - 1)]
    if high <= low:
        return change
    sums = [0.0, *accumulate(min(max(value, low), high) - (low + high) / 2 for value in near)]
    onset = start + min(range(len(sums)), key=lambda i: (sums[i], abs(start + i - after.start)))
    return Change(change.cause, range(before.start, onset), range(onset, after.stop))
