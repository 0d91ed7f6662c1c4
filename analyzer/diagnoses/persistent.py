"""Finds ranks, or whole groups of them, that are slower than the rest."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean, median_low

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import Evidence
from traceml.analyzer.diagnoses.lags import (
    OWN,
    Lag,
    column_means,
    lag_matters,
    largest_part,
    work_followed,
)
from traceml.analyzer.diagnoses.stalls import excess, find_stalls
from traceml.analyzer.diagnoses.wander import beyond_wander


def persistent_lag(run: Evidence, cells: pl.DataFrame, phases: list[str]) -> Lag | None:
    """The lag of ranks that are slower than the rest throughout."""
    above = (OWN - OWN.mean().over("key")).alias("above")
    means = dict(cells.select("rank", above).group_by("rank").agg(pl.mean("above")).rows())
    if len(means) < 2:
        return None
    line = (max(means.values()) + min(median_low(means.values()), fmean(means.values()))) / 2
    slow = {rank for rank, ms in means.items() if ms > line}
    groups = _whole_groups(run, slow, set(means))
    loose = slow.difference(*groups.values())
    if loose and 2 * len(loose) <= len(means):
        alike = _alike(run, cells, phases, loose)
        for ranks in [alike, loose] if alike != loose else [loose]:
            if lag := _lag_of(run, cells, phases, ranks):
                return lag
    if groups:
        return _lag_of(run, cells, phases, slow - loose, " and ".join(sorted(groups)[:3]))
    return None


def _alike(run: Evidence, cells: pl.DataFrame, phases: list[str], slow: set[int]) -> set[int]:
    """The slow ranks that lag in the same kind of work as the slowest."""
    if len(slow) == 1:
        return slow
    means = cells.group_by("rank").agg(pl.mean("own", *phases)).sort("own", "rank")
    inside = pl.col("rank").is_in(sorted(slow))
    usual = column_means(means.filter(~inside), phases)
    kinds = {
        row["rank"]: largest_part(run, {phase: row[phase] - usual[phase] for phase in phases})[0]
        for row in means.filter(inside).to_dicts()
    }
    leading = next(reversed(kinds.values()))
    return {rank for rank, kind in kinds.items() if kind == leading}


def _whole_groups(run: Evidence, slow: set[int], ranks: set[int]) -> dict[str, set[int]]:
    """The groups, or else the hosts, all of whose ranks are slow."""
    for column, least in (("group", 1), ("host", 2)):
        members = defaultdict(set)
        for rank, name in dict(run.data.ranks.select("rank", column).rows()).items():
            if name is not None and rank in ranks:
                members[f"{column} {name}"].add(rank)
        whole = {name: own for name, own in members.items() if own <= slow and len(own) >= least}
        if whole:
            return whole
    return {}


def _lag_of(
    run: Evidence, cells: pl.DataFrame, phases: list[str], slow: set[int], group: str | None = None
) -> Lag | None:
    inside = pl.col("rank").is_in(sorted(slow))
    steps = (
        cells.with_columns(slow=pl.when(inside).then(OWN), rest=pl.when(~inside).then(OWN))
        .group_by("key", maintain_order=True)
        .agg(
            pl.first("attempt", "step"),
            pl.max("slow", "rest"),
            wall_ms=OWN.mean(),
            together=pl.mean("slow") - pl.mean("rest"),
        )
        .with_columns(ms=(pl.col("slow") - pl.col("rest")).fill_null(0.0))
    )
    lead = steps["ms"].clip(lower_bound=0)
    trail = lead - steps["ms"]
    # Jitter puts the slow ranks ahead as often as it puts as many of the others ahead.
    others = cells["rank"].n_unique() - len(slow)
    ms = (float(lead.sum()) - float(trail.sum()) * min(len(slow) / others, 1)) / len(steps)
    if not lag_matters(run, cells, ms):
        return None
    after = column_means(cells.filter(inside), ["own", *phases])
    before = column_means(cells.filter(~inside), ["own", *phases])
    slow_ms, usual_ms = after.pop("own"), before.pop("own")
    ahead, behind = float((lead**2).sum()), float((trail**2).sum())
    if (
        ahead < limits.PERSISTENT_SHARE * (ahead + behind)
        or slow_ms - usual_ms < limits.TOGETHER_SHARE * ms
        or (lead >= ms / 2).sum() < limits.MIN_LATE_STEPS
        or _by_chance(steps["ms"], ms)
        # One of several ranks is easily the slowest, without their being slow together.
        or (len(slow) > 1 and _by_chance(steps["together"], slow_ms - usual_ms))
    ):
        return None
    follows = work_followed(cells)
    if not follows and not beyond_wander(run, before, after, limits.WANDER_BETWEEN_RANKS):
        return None
    kind, phase = largest_part(run, {name: after[name] - before[name] for name in phases})
    lag = Lag(
        kind,
        "group" if group else "persistent",
        phase,
        ms,
        slow_ms,
        usual_ms,
        after[phase] - before[phase] if phase else 0.0,
        steps.select("attempt", "step", "ms"),
        tuple(sorted(slow)),
        group,
        follows,
    )
    if lag.is_stage:
        # The best that can be had is an even split.
        steps = steps.with_columns(ms=pl.max_horizontal("slow", "rest") - pl.col("wall_ms"))
        ms, even_ms = steps.select(pl.mean("ms", "wall_ms")).row(0)
        # Where most of that is uneven batches, the lag rotates, though it ends in this stage.
        if not lag_matters(run, cells, ms) or 2 * (slow_ms - even_ms) < ms:
            return None
        lag = replace(lag, ms=ms, per_step=steps.select("attempt", "step", "ms"))
    return _timed(lag, steps)


def _timed(lag: Lag, steps: pl.DataFrame) -> Lag:
    """The lag with its period, and with its first and last step if it did not last all run."""
    stalls = find_stalls(steps, excess(pl.col("ms").clip(lower_bound=0)))
    period = stalls.period if 2 * stalls.total_ms > lag.ms * len(steps) else None
    ahead_ms = (steps["ms"] - lag.ms / 2).cum_sum()
    stop = (ahead_ms - ahead_ms.cum_min()).arg_max() or 0
    start = ahead_ms[: stop + 1].arg_min() or 0
    margin = max(limits.STALL_WIDTH, len(steps) // 10, 2 * (period or 0))
    return replace(
        lag,
        period_steps=period,
        onset_step=steps["step"][start + 1] if margin <= start < stop else None,
        last_step=steps["step"][stop] if stop < len(steps) - margin else None,
    )


def _by_chance(leads: pl.Series, mean_ms: float) -> bool:
    """Whether ranks that take turns at being slow could be this far ahead in so few steps."""
    ms = pl.col("ms")
    lead = ms.clip(lower_bound=0)
    contested = -ms.min() >= limits.CONTESTED * (lead**2).sum() / lead.sum()
    unsure = mean_ms < limits.LAG_ERRORS * ms.std() / pl.len().sqrt()
    return bool(leads.to_frame("ms").select(contested & unsure).item())
