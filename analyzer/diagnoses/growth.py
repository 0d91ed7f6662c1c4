"""Weighs a proposed change of step time: how large it is, and whether chance explains it.

Rows have attempt, step, `work` (tokens or samples), `ms` and the phases of `ms`.
"""

import math
from dataclasses import dataclass

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import Evidence
from traceml.analyzer.diagnoses.levels import Change
from traceml.analyzer.diagnoses.wander import Step, Suspect, at_work_of, beyond_wander, in_doubt


@dataclass(frozen=True)
class Growth:
    """The typical step in two stretches of rows."""

    before_ms: float
    after_ms: float
    extra_ms: float  # the part of the difference that is a loss
    phases: dict[str, float]  # growth of each phase that grew
    steadied: bool  # the machine's speed changed too, and the figures leave that out
    doubtful: bool  # the machine's speed may be all that changed

    @property
    def phase(self) -> str | None:
        return max(self.phases, key=self.phases.__getitem__, default=None)


def lasts(change: Change, rows: pl.DataFrame) -> range:
    return change.after if change.cause == "episode" else range(change.after.start, len(rows))


def typical(rows: pl.DataFrame, stretch: range) -> dict[str, float]:
    """Means over a stretch, without its slowest tenth."""
    ms = pl.col("ms")
    kept = rows[stretch.start : stretch.stop].filter(ms <= ms.quantile(0.9, "lower"))
    means = kept.drop("attempt", "step").mean().row(0, named=True)
    return {name: value or 0.0 for name, value in means.items()}


def weigh(
    run: Evidence, rows: pl.DataFrame, change: Change, movers: list[Suspect]
) -> Growth | None:
    """How much slower the steps got, or None if that is too little, or no loss at all."""
    before, after = typical(rows, change.before), typical(rows, change.after)
    due = at_work_of(before, after)
    del due["work"], after["work"]
    old, due_ms, new = before["ms"], due.pop("ms"), after.pop("ms")
    extra = new - due_ms
    if old <= 0 or extra < limits.MIN_CHANGE * due_ms:
        return None
    moved = _moved(rows, change, movers, due, after) if movers else []
    measured = sum(after.values()) - sum(due.values())
    if moved == ["input"]:
        real = 2 * measured >= extra  # that wait also grows when the model gets faster
    else:
        real = bool(moved) if movers else beyond_wander(run, due, after, limits.WANDER_OVER_TIME)
    if not real or extra < _uncertainty(rows, change, old, new):
        return None
    if change.cause == "step_change" and run.wanders and _seen_before(rows, change, old, new):
        return None
    grown = {
        phase: after[phase] - due[phase] for phase in moved or due if after[phase] > due[phase]
    }
    steadied = bool(movers) and abs(measured - extra) >= limits.MIN_CHANGE * old
    doubtful = len(moved) != 1 and in_doubt(run, due, after)
    return Growth(old, new, extra, grown, steadied, doubtful)


def cost_ms(rows: pl.DataFrame, change: Change, growth: Growth) -> float:
    """What a jump or an episode costs the mean row. Steps that settle lower again cost less."""
    slow = lasts(change, rows)
    level = min(growth.before_ms, typical(rows, range(slow.start))["ms"])
    above = float(rows["ms"][slow.start : slow.stop].sum()) / len(slow) - level
    return min(growth.extra_ms, max(above, 0.0)) * len(slow) / len(rows)


def _moved(
    rows: pl.DataFrame, change: Change, movers: list[Suspect], before: Step, after: Step
) -> list[str]:
    """The phases that grew by more than the machine explains."""
    views = [(before, after)]
    if change.cause == "step_change":
        # The machine may have slowed in the same few steps. The whole run averages that out.
        earlier, later = (
            typical(rows, range(change.after.start)),
            typical(rows, lasts(change, rows)),
        )
        views.append((at_work_of(earlier, later), later))
    return [p for m in movers if any(m.margin(*view) > 0 for view in views) for p in m.phases]


def _seen_before(rows: pl.DataFrame, change: Change, old: float, new: float) -> bool:
    """Whether the new level is an old one or the first real one, so that a fast spell ended."""
    if change.after.start < limits.FAST_START_STEPS and new < (1 + limits.WANDER_OVER_TIME) * old:
        return True
    level = pl.col("ms").rolling_median(limits.STALL_WIDTH, center=True, min_samples=1)
    share = (
        rows.head(change.after.start)
        .select((level >= new - (new - old) * limits.RECOVERED).mean())
        .item()
    )
    return bool(share >= limits.SEEN_BEFORE)


def _uncertainty(rows: pl.DataFrame, change: Change, old: float, new: float) -> float:
    """The difference between the two stretches that chance could make, given the search."""
    level = pl.col("ms").clip(lower_bound=1e-6).log()
    # A rhythm of short and long steps is no noise.
    moves = (level.diff(n).abs().median() for n in range(2, limits.LONGEST_RHYTHM + 1))
    jitter = rows.select(pl.min_horizontal(moves)).item()
    variance = old**2 / len(change.before) + new**2 / len(change.after)
    return float(limits.CHANGE_ERRORS * jitter * math.sqrt(variance))
