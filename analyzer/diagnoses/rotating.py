"""Finds the lag of whichever rank is slowest in each step."""

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.budget import UNKNOWN, WAITING, Budget
from traceml.analyzer.diagnoses.evidence import Evidence
from traceml.analyzer.diagnoses.lags import (
    KINDS,
    OWN,
    Lag,
    column_means,
    lag_matters,
    largest_part,
    work_followed,
)
from traceml.analyzer.diagnoses.wander import Step, beyond_wander


def rotating_lags(
    run: Evidence, cells: pl.DataFrame, phases: list[str], budget: Budget
) -> list[Lag]:
    """Waiting that makes no such lag goes, in `budget`, to the phase that causes it."""
    names = ["own", *phases]
    steps = cells.group_by("key", maintain_order=True).agg(
        pl.first("attempt", "step"),
        pl.col(names).get(OWN.arg_max()).name.prefix("top_"),
        pl.col(names).mean().name.prefix("mean_"),
        pl.col(names).quantile(0.5, "lower").name.prefix("usual_"),
    )
    means = column_means(steps, steps.columns)
    top, mean, usual = ({n: means[f"{at}_{n}"] for n in names} for at in ("top", "mean", "usual"))
    by_rank = cells.group_by("rank").agg(OWN.mean())["own"].to_list()
    rotates = max(by_rank) - mean["own"] < limits.PERSISTENT_SHARE * (top["own"] - mean["own"])
    lags = []
    for kind in KINDS:
        own = _members(run, kind, phases)
        # A stall can be removed. Uneven compute can only be spread evenly.
        base = "mean" if kind == "COMPUTE" else "usual"
        ms = sum(top[phase] - means[f"{base}_{phase}"] for phase in own)
        if own and rotates and lag_matters(run, cells, ms):
            lead = pl.sum_horizontal(pl.col(f"top_{p}") - pl.col(f"{base}_{p}") for p in own)
            per_step = steps.select("attempt", "step", ms=lead)
            follows = work_followed(cells) if kind == "COMPUTE" else None
            if kind == "COMPUTE":
                real = bool(follows) or _beyond_chance(run, cells, ms / mean["own"], usual, top)
            else:
                # Otherwise every rank is slow there, and some are merely slower.
                real = ms > sum(usual[phase] for phase in own)
            if real and (per_step["ms"] >= ms / 2).sum() >= limits.MIN_LATE_STEPS:
                _, phase = largest_part(run, {p: top[p] - usual[p] for p in own})
                grown = top[phase] - usual[phase] if phase else 0.0
                claimed = budget.take(ms - sum(top[p] - mean[p] for p in own), *own)
                budget.take(ms - claimed, WAITING, UNKNOWN)
                times = ms, top["own"], usual["own"], grown
                lags.append(Lag(kind, "rotating", phase, *times, per_step, follows=follows))
                continue
        if kind != "COMPUTE":
            for phase in own:
                budget.left[phase] += budget.take(top[phase] - mean[phase], WAITING)
    return lags


def _members(run: Evidence, kind: str, phases: list[str]) -> list[str]:
    """The phases that hold a kind of work. Compute that was not measured is in `other`."""
    members = KINDS[kind]
    if not run.compute_known and kind != "INPUT":
        members = ("other",) if kind == "COMPUTE" else ()
    return [phase for phase in members if phase in phases]


def _beyond_chance(run: Evidence, cells: pl.DataFrame, lead: float, usual: Step, top: Step) -> bool:
    """Whether ranks differ by more than equal ones do. The slowest is `lead` above their mean."""
    if lead < limits.JITTER_LEAD:
        scatter = cells.select((OWN / OWN.mean().over("key")).std()).item()
        if run.wanders or scatter < limits.JITTER:
            return False
    waiting = 0.0 if run.on_gpu else run.share("thread_runqueue")
    behind_ms = top["own"] - usual["own"]
    if waiting >= limits.CONTENDED and behind_ms < limits.TAKING_TURNS * waiting * run.wall_ms:
        return False
    before, after = ({p: ms for p, ms in step.items() if p != "own"} for step in (usual, top))
    return beyond_wander(run, before, after, limits.WANDER_IN_ONE_STEP)
