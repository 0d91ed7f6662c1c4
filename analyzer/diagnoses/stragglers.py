"""INPUT, COMPUTE and HOST STRAGGLER: ranks that the others wait for."""

from dataclasses import replace

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses.budget import UNKNOWN, WAITING, Budget
from traceml.analyzer.diagnoses.cells import WORK, comparable_cells
from traceml.analyzer.diagnoses.evidence import SCHEDULED, Evidence, phase_name, sentences
from traceml.analyzer.diagnoses.lags import Lag, column_means
from traceml.analyzer.diagnoses.persistent import persistent_lag
from traceml.analyzer.diagnoses.rotating import rotating_lags
from traceml.analyzer.diagnoses.wander import page_faults_ms
from traceml.analyzer.formatting import duration, rank_list
from traceml.analyzer.result import Finding

# A bad rank may hide a second one, and a slow group behind both.
_ROUNDS = 3


def stragglers(run: Evidence) -> tuple[list[Finding], Budget]:
    """The findings, and what is left of the step without them."""
    cells = comparable_cells(run)
    budget = _whole_step(run, cells)
    lags = [] if cells is None else _lags(run, cells, budget)
    if not lags:
        return [], budget
    steps = pl.concat(lag.per_step for lag in lags).group_by("attempt", "step").agg(pl.sum("ms"))
    lagging = frozenset(lag.phase for lag in lags)
    budget = replace(budget, straggling=steps.sort("attempt", "step"), lagging=lagging)
    return [_finding(run, lag) for lag in lags], budget


def _whole_step(run: Evidence, cells: pl.DataFrame | None) -> Budget:
    """The mean step, with waiting for slower ranks set apart from the phases that it was in."""
    left = dict(run.mean)
    left[UNKNOWN] = max(run.wall_ms - sum(left.values()), 0.0)
    budget = Budget(left)
    if cells is None:
        return budget
    least_ms = cells.group_by("key").agg(pl.min("sync")).select(pl.mean("sync")).item()
    left[WAITING] = budget.take(budget.has("sync") - least_ms, "sync")
    if run.mean:
        left[WAITING] += left.pop(UNKNOWN)
    hidden = column_means(cells, [f"hidden_{phase}" for phase in WORK])
    left[WAITING] += sum(budget.take(hidden[f"hidden_{phase}"], phase) for phase in WORK)
    for phase in SCHEDULED:
        if run.mean.get(phase):
            left[phase] += budget.take(_busiest(run, phase) - left[phase], WAITING)
    return budget


def _busiest(run: Evidence, phase: str) -> float:
    """A phase's time per step on the rank that does most of it, which the others wait for."""
    spent = (pl.col(f"{phase}_ms") * pl.col("steps")).max().alias("ms")
    return float(run.data.ranks.group_by("attempt").agg(spent)["ms"].sum()) / run.steps


def _lags(run: Evidence, cells: pl.DataFrame, budget: Budget) -> list[Lag]:
    phases = [phase for phase in WORK if phase in cells.columns]
    lags: list[Lag] = []
    while len(lags) < _ROUNDS and (lag := persistent_lag(run, cells, phases)):
        lags.append(lag)
        if lag.is_stage:
            budget.take(lag.ms, WAITING, UNKNOWN)
            return lags  # an even split leaves nothing to rotate
        everyone = column_means(cells, phases)
        cells = cells.filter(~pl.col("rank").is_in(list(lag.ranks)))
        others = column_means(cells, phases)
        claimed = sum(budget.take(everyone[phase] - others[phase], phase) for phase in phases)
        budget.take(lag.ms - claimed, WAITING, UNKNOWN)
    if cells["rank"].n_unique() > 1:
        lags += rotating_lags(run, cells, phases, budget)
    return lags


def _finding(run: Evidence, lag: Lag) -> Finding:
    throttled = None
    if lag.ranks and lag.kind == "COMPUTE":
        throttled = run.throttling(pl.col("rank").is_in(list(lag.ranks)))
    # Stack samples see the host, and single out a line of the model only by comparing ranks.
    sampled = lag.kind != "COMPUTE" or (lag.ranks and not run.on_gpu)
    return run.loss(
        f"{lag.kind} STRAGGLER",
        lag.cause,
        lag.ms,
        sentences(_who(lag), _where(lag), throttled or _slow_group(run, lag)),
        "Check that GPU's cooling and power limit." if throttled else _advice(run, lag),
        ranks=lag.ranks,
        onset_step=lag.onset_step,
        period_steps=lag.period_steps,
        location=run.location(lag.phase, lag.ranks) if sampled else None,
        sql=queries.by_rank(lag.phase) if lag.ranks else queries.slowest_rank(lag.phase),
        phase=lag.phase,
    )


def _who(lag: Lag) -> str:
    slow, usual = duration(lag.slow_ms), duration(lag.usual_ms)
    if not lag.ranks:
        return f"The slowest rank keeps changing: it works {slow} a step, a typical one {usual}."
    who = f"{lag.group} ({rank_list(lag.ranks)})" if lag.group else rank_list(lag.ranks)
    verb = "works" if len(lag.ranks) == 1 or (lag.group and " and " not in lag.group) else "work"
    return f"{who} {verb} {slow} a step against {usual} on the other ranks, which wait."


def _where(lag: Lag) -> str:
    if lag.phase is None:
        return "The data does not say in which phase."
    parts = [
        f"Of the difference, {duration(lag.phase_ms)} is in {phase_name(lag.phase)}",
        lag.period_steps and f"as a stall every {lag.period_steps:,} steps",
        lag.onset_step and f"from step {lag.onset_step:,} on",
        lag.last_step and f"until step {lag.last_step:,}",
        lag.follows and f"and it follows the {lag.follows} in the batch",
    ]
    return ", ".join(part for part in parts if isinstance(part, str)) + "."


def _slow_group(run: Evidence, lag: Lag) -> str | None:
    """A sentence on the part of a rotating lag that a group with more work accounts for."""
    if lag.ranks or lag.kind != "COMPUTE" or not run.staged:
        return None
    above = (pl.col("own_ms") - pl.mean("own_ms")).alias("ms")
    groups = run.data.ranks.select("group", above).drop_nulls().group_by("group").mean()
    name, ms = groups.sort("ms", "group").row(-1)
    if ms < limits.GROUP_PART * lag.ms:
        return None
    return f"Group {name} also has {duration(ms)} more work than the mean."


def _advice(run: Evidence, lag: Lag) -> str:
    who = rank_list(lag.ranks) if lag.ranks else ""
    if lag.follows == "tokens":
        return "Give the ranks equal numbers of tokens: pack sequences, or batch them by length."
    if lag.follows == "samples":
        return "Give every rank the same number of samples in a step."
    if lag.phase == "gc":
        return "Call gc.disable(), and gc.collect() on all ranks in the same step now and then."
    if lag.kind == "INPUT":
        if not who:
            return "Some batches load slowly. Find those samples, or prefetch further ahead."
        return f"Compare the data shard, the storage and the loader's CPU of {who} with the rest."
    if lag.kind == "HOST":
        if not who:
            return "Move that work off the training thread, or do it on all ranks in the same step."
        return (
            f"Look at what runs only on {who}, such as logging. Do it less, or in the background."
        )
    if not who:
        return "Even out the work in a step, for example by batching sequences by length."
    if lag.is_stage:
        return f"Move work, such as layers, from {lag.group} to the other groups."
    if run.wanders and page_faults_ms(run) >= lag.ms:
        return (
            f"Look for extra work on {who}. If there is none, suspect page faults: memory keeps "
            "shrinking and growing, which jemalloc or tcmalloc avoids."
        )
    device = "GPU" if run.on_gpu else "hardware"
    return (
        f"Look for extra work on {who}. If there is none, check the {device} and what else runs "
        "there, or replace the host."
    )
