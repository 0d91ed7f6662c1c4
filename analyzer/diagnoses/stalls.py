"""Tells the steps in which a timing stalls from its ordinary level, and finds their period."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import Evidence


@dataclass(frozen=True)
class Stalls:
    count: int = 0
    total_ms: float = 0.0  # above the level around them
    period: int | None = None

    @property
    def mean_ms(self) -> float:
        return self.total_ms / max(self.count, 1)

    def hiccup_ms(self, run: Evidence) -> float:
        """Their time, if they are one short pause such as a busy machine makes by chance."""
        small = min(limits.HICCUP_MS, run.thresholds.critical * run.wall_ms * run.steps)
        return self.total_ms if run.wanders and self.count == 1 and self.total_ms < small else 0.0


def floor(values: pl.Expr) -> pl.Expr:
    """`values` without upward spikes of any period. Unlike an average, it keeps edges sharp."""
    lows = values.rolling_min(limits.STALL_WIDTH, center=True, min_samples=1)
    return lows.rolling_max(limits.STALL_WIDTH, center=True, min_samples=1)


def excess(values: pl.Expr) -> pl.Expr:
    """How far each step's value stalls above its floor; 0 where it does not."""
    values = values.fill_null(0.0)
    low = floor(values)
    felt = values - low >= limits.STALL_STEP_SHARE * (pl.col("wall_ms") - values + low).median()
    return pl.when((values >= limits.STALL_RATIO * low) & felt).then(values - low).otherwise(0.0)


def find_stalls(steps: pl.DataFrame, ms: pl.Expr) -> Stalls:
    """The stalls among `steps`, given the time that each step stalls for."""
    stalled = steps.select("step", ms=ms).filter(pl.col("ms") > 0)
    if stalled.is_empty():
        return Stalls()
    size = pl.col("ms")
    typical = size.sort().filter(size.sort().cum_sum() >= size.sum() / 4).first()
    large = stalled.filter(size >= typical * limits.SMALL_STALL)["step"].to_list()
    period = _period(large, steps["step"][0], steps["step"][-1])
    return Stalls(len(large), float(stalled["ms"].sum()), period)


def filling_steps(run: Evidence, phase: str) -> int:
    """For how many steps a phase was slow before it turned fast for good, as a cache does."""
    series = run.data.series
    if not run.mean.get(phase) or len(series) < limits.MIN_DRIFT_STEPS:
        return 0
    ms, half = pl.col(f"{phase}_ms").fill_null(0.0), len(series) // 2
    first, late, late_wall = series.select(
        first=floor(ms).head(limits.STALL_WIDTH).median(),
        late=ms.slice(half).mean(),
        late_wall=pl.col("wall_ms").slice(half).mean(),
    ).row(0)
    if late >= run.thresholds.warning * late_wall or first <= limits.STALL_RATIO * late:
        return 0
    slow = series.select((floor(ms) > first / 2).sum()).item()
    return int(slow) * run.data.width if run.matters(run.mean[phase]) else 0


def _period(steps: Sequence[int], first: int, last: int) -> int | None:
    # A stall may spill into the next step.
    starts = [*steps[:1], *(b for a, b in pairwise(steps) if b != a + 1)]
    gaps = Counter(b - a for a, b in pairwise(starts) if b > a)
    if not gaps:
        return None
    gap, times = gaps.most_common(1)[0]
    if times == 1:
        # Two stalls have a period only if it leaves no room for a third.
        return gap if len(starts) == 2 and max(starts[0] - first, last - starts[1]) <= gap else None
    return gap if times >= limits.PERIOD_AGREEMENT * gaps.total() else None
