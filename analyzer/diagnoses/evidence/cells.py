"""Prepares the ranks' steps for comparison: the work that each could hold up the others with."""

from statistics import median

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence.run import COMPUTE, SCHEDULED, Evidence

# The phases in which a rank can hold up the others.
WORK = ("input", "h2d", *COMPUTE, "gc", "other")


def comparable_cells(run: Evidence) -> pl.DataFrame | None:
    """The rows of steps that several ranks share, or None if there are too few.

    Columns: attempt, step, key (one per step), rank, present (ranks in the step), sync, each phase
    of WORK that occurs, tokens and samples if they vary, and `hidden_<phase>` for waiting that was
    found in other phases than `sync` and taken out of them. `unclaimed` is what is left of
    `own_ms` without that waiting and without the scheduled work, which other rules claim.
    """
    cells = run.data.cells
    if cells["rank"].n_unique() < 2:
        return None
    phases = [phase for phase in WORK if run.mean.get(phase)]
    scheduled = pl.sum_horizontal(f"{phase}_ms" for phase in SCHEDULED)
    step = pl.col("step")
    cells = cells.select(
        "attempt",
        "step",
        "rank",
        *(pl.col(f"{phase}_ms").fill_null(0.0).alias(phase) for phase in phases),
        *(unit for unit in ("tokens", "samples") if cells[unit].min() != cells[unit].max()),
        key=((step != step.shift()) | (pl.col("attempt").diff() != 0)).fill_null(True).cum_sum(),
        sync=pl.col("sync_ms").fill_null(0.0),
        unclaimed=pl.col("own_ms") - scheduled,
    ).with_columns(present=pl.len().over("key"))
    present = pl.col("present")
    # In a step that lacks the slow rank, the others' waiting looks like communication.
    shared = cells.filter(present > 1)
    kept = shared.filter(present >= present.max().over("attempt").min())
    if kept["key"].n_unique() < min(limits.TREND_STEPS, shared["key"].n_unique() / 2):
        kept = shared
    if kept["key"].n_unique() < limits.REPEATS:
        return None
    hiding = _hiding_places(run, phases)
    return _uncover(kept, hiding) if hiding else kept


def _hiding_places(run: Evidence, phases: list[str]) -> list[str]:
    if run.is_set("strategy.hidden_sync"):
        ddp = run.data.environment.get("strategy") == "ddp"
        return [phase for phase in (("backward",) if ddp else COMPUTE) if phase in phases]
    if "sync" in run.mean:
        return []

    def raised(phase: str) -> float:
        # Most ranks wait, so the phase that they wait in is high on most and low on the slow one.
        means = run.data.ranks[f"{phase}_ms"].drop_nulls().to_list()
        return float(median(means) - min(means))

    places: list[str] = [phase for phase in ("other", "backward") if phase in phases]
    if len(places) == 2:
        # A rank that is slow in backward raises that phase about as much, among two ranks.
        in_backward = limits.NEARLY_ALL * raised("backward") > raised("other")
        return ["backward" if in_backward else "other"]
    return places


def _uncover(cells: pl.DataFrame, places: list[str]) -> pl.DataFrame:
    """Take out of `places` as much as another rank's lateness elsewhere accounts for."""
    extra = {phase: pl.col(phase) - pl.col(phase).min().over("key") for phase in places}
    visible = pl.col("unclaimed") - pl.sum_horizontal(places)
    cells = cells.with_columns(
        *(ms.alias(f"hidden_{phase}") for phase, ms in extra.items()),
        early=visible.max().over("key") - visible,
    )
    total = pl.sum_horizontal(f"hidden_{phase}" for phase in places)
    hidden = pl.min_horizontal(total, "early")
    parts = {phase: (pl.col(f"hidden_{phase}") * hidden / total).fill_nan(0.0) for phase in places}
    return cells.with_columns(
        *(ms.alias(f"hidden_{phase}") for phase, ms in parts.items()),
        *((pl.col(phase) - ms).alias(phase) for phase, ms in parts.items()),
        unclaimed=pl.col("unclaimed") - hidden,
    )
