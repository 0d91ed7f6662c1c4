"""Counts the stalls of a phase, as the `stalls` view defines them, and finds their period."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence.run import Evidence


@dataclass(frozen=True)
class Stalls:
    ms: float = 0.0  # what they add to the mean step
    # These leave out small stalls beside much larger ones, which would hide the period.
    count: int = 0
    each_ms: float = 0.0
    period: int | None = None
    sql: str | None = None  # returns `count` and `each_ms`

    def hiccup_ms(self, run: Evidence) -> float:
        """Their cost, if they are one short pause such as any machine makes by chance."""
        small = self.each_ms < limits.HICCUP_MS and self.ms < run.thresholds.critical * run.pace_ms
        return self.ms if self.count == 1 and small and run.short_on_cpu else 0.0


def find_stalls(run: Evidence, phase: str, *, epoch_start: bool | None = None) -> Stalls:
    """With `epoch_start`, only those in the steps that begin an epoch, or in those that do not."""
    steps, keys = run.data.detail, ["attempt", "step"]
    conditions = [f"phase = '{phase}'", run.data.detail_steps or "true"]
    rows = run.data.stalls.filter(pl.sql_expr(" and ".join(conditions)))
    if epoch_start is not None:
        rows = rows.join(steps.filter("epoch_start"), keys, "semi" if epoch_start else "anti")
        starts = "(select (attempt, step) from steps where epoch_start)"
        conditions.append(f"(attempt, step) {'in' if epoch_start else 'not in'} {starts}")
    if rows.is_empty():
        return Stalls()
    sizes = rows["excess_ms"].sort()
    total_ms = float(sizes.sum())
    typical_ms = sizes.filter(sizes.cum_sum() >= limits.MINOR_PART * total_ms)[0]
    conditions.append(f"excess_ms >= {limits.MINOR_PART * typical_ms:.6g}")
    large = rows.filter(pl.sql_expr(conditions[-1])).sort(keys)
    where = " and ".join(condition for condition in conditions if condition != "true")
    return Stalls(
        ms=total_ms / len(steps),
        count=len(large),
        each_ms=large.select(pl.mean("excess_ms")).item(),
        period=period_of(large["step"].to_list(), steps["step"][0], steps["step"][-1]),
        sql=f"select count(*) as stalls, avg(excess_ms) as stall_ms from stalls where {where}",
    )


def period_of(steps: Sequence[int], first: int, last: int) -> int | None:
    """The gap between most of `steps`, which lie between `first` and `last`."""
    # A stall may spill into the next step.
    starts = [*steps[:1], *(b for a, b in pairwise(steps) if b != a + 1)]
    gaps = Counter(b - a for a, b in pairwise(starts) if b > a)
    if not gaps:
        return None
    gap, times = gaps.most_common(1)[0]
    if times == 1:
        # Two stalls have a period only if it leaves no room for a third.
        return gap if len(starts) == 2 and max(starts[0] - first, last - starts[1]) <= gap else None
    return gap if 2 * times > gaps.total() else None


def filling_steps(run: Evidence, phase: str) -> int:
    """For how many steps a phase was slow before it turned fast for good, as a cache does."""
    series = run.data.series
    if len(series) < limits.TREND_STEPS or not run.matters(run.mean.get(phase, 0.0)):
        return 0
    ms, half = series[f"{phase}_ms"].fill_null(0.0), len(series) // 2
    late_ms, late_wall_ms = float(ms[half:].sum()), float(series["wall_ms"][half:].sum())
    slow = ms > run.mean[phase]
    # Slow from the first steps on, which a stall is not.
    from_start = 2 * slow.head(limits.MIN_STEPS).sum() > limits.MIN_STEPS
    cured = late_ms < run.thresholds.warning * late_wall_ms and 4 * late_ms < float(ms.sum())
    return int(slow.sum()) * run.data.width if from_start and cured else 0
