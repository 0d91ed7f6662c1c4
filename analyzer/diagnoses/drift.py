"""Finds the rise from start to end that remains once jumps and episodes are taken out."""

from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import Evidence
from traceml.analyzer.diagnoses.growth import Growth, lasts, typical, weigh
from traceml.analyzer.diagnoses.levels import Change, rhythm
from traceml.analyzer.diagnoses.wander import Suspect

_PARTS = 8
# Each end of the run is this many times shorter than the run.
_ENDS = 12


def find_drift(
    run: Evidence, rows: pl.DataFrame, changes: list[tuple[Change, Growth]], movers: list[Suspect]
) -> tuple[Change, Growth, float] | None:
    """The drift, and what it costs the mean step."""
    if (period := rhythm(rows["ms"])) > 1:
        rows = rows.with_columns(pl.exclude("attempt", "step").rolling_mean(period).backward_fill())
    rest, count = _without(rows, changes), len(rows)
    edge = max(count // _ENDS, limits.STALL_WIDTH)
    change = Change("gradual", range(edge), range(count - edge, count))
    growth = weigh(run, rest, change, movers)
    if growth is None or not _rises_between_jumps(rows, rest, changes, edge):
        return None
    parts = [range(count * part // _PARTS, count * (part + 1) // _PARTS) for part in range(_PARTS)]
    levels = [typical(rest, part)["ms"] for part in parts]
    rise = growth.after_ms - growth.before_ms
    # A drift is under way in more than one place, and does not turn back for long.
    moves = [b - a for a, b in pairwise([growth.before_ms, *levels, growth.after_ms])]
    places = sum(move > limits.DRIFT_MOVE * rise for move in moves)
    setback = -sum(min(move, 0) for move in moves)
    # One rise that is no jump is a ramp, in a run that is long and steady enough to show it.
    ramps = len(parts[0]) >= limits.MIN_DRIFT_STEPS and not run.wanders
    if setback > limits.DRIFT_SETBACK * rise or (places < limits.DRIFT_PLACES and not ramps):
        return None
    # The first stretch has risen already, by half of what it rises to the second.
    second = typical(rest, range(edge, 2 * edge))["ms"]
    start = growth.before_ms - min(max(second - growth.before_ms, 0) / 2, limits.DRIFT_MOVE * rise)
    ms = (fmean(levels) - start) * min(growth.extra_ms / rise, 1)
    # Shorter stretches, where they still average the noise out, come closer to the two ends.
    tip = max(count // 100, min(edge, limits.MIN_DRIFT_STEPS))
    first, last = rest.select(a=pl.head("ms", tip).median(), b=pl.tail("ms", tip).median()).row(0)
    if first > 0 and last - first > rise:
        growth = replace(growth, before_ms=first, after_ms=last)
    return (change, growth, ms) if ms > 0 else None


def _without(rows: pl.DataFrame, changes: list[tuple[Change, Growth]]) -> pl.DataFrame:
    for change, growth in changes:
        inside = pl.int_range(pl.len()).is_between(change.after.start, lasts(change, rows)[-1])
        moved = {"ms": growth.extra_ms, **growth.phases}
        rows = rows.with_columns(pl.col(name) - ms * inside for name, ms in moved.items())
    return rows


def _rises_between_jumps(
    rows: pl.DataFrame, rest: pl.DataFrame, changes: list[tuple[Change, Growth]], edge: int
) -> bool:
    """Whether the levels rise too, each against its own height. A jump's size is not exact."""
    jumps = [change.after.start for change, _ in changes if change.cause == "step_change"]
    if not jumps:
        return True
    rise = 0.0
    for start, stop in pairwise([0, *jumps, len(rows)]):
        if size := min(edge, (stop - start) // 2):
            head, tail = range(start, start + size), range(stop - size, stop)
            grown = typical(rest, tail)["ms"] - typical(rest, head)["ms"]
            rise += grown / max(typical(rows, head)["ms"], 1e-6)
    return rise >= limits.SLACK * limits.MIN_CHANGE
