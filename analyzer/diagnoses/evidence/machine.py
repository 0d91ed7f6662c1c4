"""Tells a job that got slower from a CPU that did.

A slower CPU slows all phases alike. So the middle one of forward, backward and the optimizer shows
the machine's speed, and a phase that grew by more than that has a cause of its own.
"""

from collections.abc import Mapping
from dataclasses import replace
from statistics import median_low

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence.run import COMPUTE
from traceml.analyzer.result import Finding

Step = Mapping[str, float]  # the time in each phase


def _factors(before: Step, after: Step) -> list[float]:
    # A model that was not measured is in `other`.
    phases = COMPUTE if before.get("backward") else ("other",)
    return [after[phase] / before[phase] for phase in phases if before.get(phase)] or [1.0]


def beyond_speed(before: Step, after: Step) -> dict[str, float]:
    """How much longer each phase takes than it did, at the machine's later speed."""
    factor = median_low(_factors(before, after))
    # The other phases may be sleeps, which a faster machine does not shorten.
    due = {p: ms * (factor if p in COMPUTE else max(factor, 1.0)) for p, ms in before.items()}
    return {phase: after[phase] - ms for phase, ms in due.items() if after[phase] > ms}


def own_growth(before: Step, after: Step) -> dict[str, float]:
    """The part of each phase's measured growth that the machine's speed does not explain."""
    beyond = beyond_speed(before, after)
    return {p: min(ms, after[p] - before[p]) for p, ms in beyond.items() if after[p] > before[p]}


def moved_alike(before: Step, after: Step) -> bool:
    factors = _factors(before, after)
    even = median_low(factors) <= limits.MATRIX_SLOWING * min(factors)
    return even and sum(own_growth(before, after).values()) < limits.MIN_CHANGE * sum(
        before.values()
    )


def at_one_speed(rows: pl.DataFrame) -> pl.Series:
    """The `ms` of each row, had the machine kept to one speed. It only serves to locate a rise."""
    usual = {p: low for p in COMPUTE if p in rows.columns and (low := rows[p].quantile(0.25))}
    if len(usual) < len(COMPUTE):
        return rows["ms"]
    slower = pl.concat_list(pl.col(phase) / ms for phase, ms in usual.items()).list.median()
    return rows.select(pl.col("ms") - (slower - 1) * sum(usual.values()))["ms"]


def as_doubt(finding: Finding) -> Finding:
    """The finding as a remark, with no cost."""
    why = f"{finding.why} In so short a run on a CPU, the machine may be the cause."
    advice = "To tell the job from the machine, record for more than two minutes."
    return replace(finding, severity="info", why=why, next=advice, lost_s=None, speedup=None)
