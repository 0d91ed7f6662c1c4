"""SLOWDOWN: steps that got slower, at once, by degrees or for a while."""

import math
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses.budget import UNKNOWN, WAITING, Budget
from traceml.analyzer.diagnoses.drift import find_drift
from traceml.analyzer.diagnoses.evidence import COMPUTE, SCHEDULED, Evidence, phase_name, sentences
from traceml.analyzer.diagnoses.growth import Growth, cost_ms, weigh
from traceml.analyzer.diagnoses.host import CONTENTION_ADVICE, rising_contention
from traceml.analyzer.diagnoses.levels import Change, find_changes
from traceml.analyzer.diagnoses.wander import Suspect, lone_movers
from traceml.analyzer.formatting import duration, percent
from traceml.analyzer.result import Finding

# These name their own cause, which outranks the slowdown that they make.
_EXPLAINED = (*SCHEDULED, "gc")
_ADVICE = {
    "input": "Check the storage, the loader's workers, and whether the data differs there.",
    "sync": "Check the network, and what else was using it.",
    "other": "A list that is rescanned, or logging that starts late, would do that.",
}


def slowdown(run: Evidence, budget: Budget) -> Iterator[Finding]:
    skipped = _prefetched(run)
    if len(run.data.series) - skipped < limits.MIN_DRIFT_STEPS:
        return
    rows = _evened(_rows(run, budget)[skipped:])
    movers = [m for m in lone_movers(run, rows) if budget.lagging.isdisjoint(m.phases)]
    found = _rises(run, rows, [])
    if movers:
        # What the other phases did meanwhile was the machine, and would only blur the shape...
        rest = pl.col("ms") - pl.sum_horizontal(p for mover in movers for p in mover.phases)
        steady = rows.with_columns(ms=pl.sum_horizontal(m.steadied() for m in movers) + rest.mean())
        lone = _rises(run, steady, movers)
        # ...unless that hides most of a rise that is too large to be the machine.
        vast = sum(ms for _, g, ms in found if g.extra_ms >= limits.WANDER_OVER_TIME * g.before_ms)
        if vast > 2 * sum(ms for _, _, ms in lone):
            movers = []
        else:
            rows, found = steady, lone
    episodes = sum(change.cause == "episode" for change, _, _ in found)
    for change, growth, row_ms in found:
        ms = row_ms * len(rows) / len(run.data.series)
        least = 0.0
        if change.cause == "episode":
            least = limits.MIN_EPISODE_SHARE if episodes <= limits.MOST_EPISODES else math.inf
        if run.wanders:
            sure = movers and change.cause != "episode"
            least = max(least, run.thresholds.warning * (limits.LESSER_SHARE if sure else 1))
        if ms < least * run.wall_ms:
            continue
        waits = rising_contention(run, _during(rows, change), growth)
        if waits and waits[0] >= limits.CONTENDED_BY_OTHERS:
            continue  # it comes and goes with a contention that is reported as a whole
        if growth.doubtful and not waits:
            yield _as_doubt(_finding(run, rows, change, growth, ms, waits))
            continue
        grown = growth.phases or {UNKNOWN: 1.0}
        shares = {phase: ms * part / sum(grown.values()) for phase, part in grown.items()}
        taken = sum(budget.take(part, phase) for phase, part in shares.items())
        taken += budget.take(ms - taken, WAITING)
        if taken:
            budget.has_contention &= waits is None
            yield _finding(run, rows, change, growth, taken, waits)


def _rises(
    run: Evidence, rows: pl.DataFrame, movers: list[Suspect]
) -> list[tuple[Change, Growth, float]]:
    """Each change, and what it costs the mean row."""
    changes = [(c, g) for c in find_changes(rows["ms"]) if (g := weigh(run, rows, c, movers))]
    found = [(c, g, cost_ms(rows, c, g)) for c, g in changes]
    drift = find_drift(run, rows, changes, movers)
    return [*found, drift] if drift else found


def _prefetched(run: Evidence) -> int:
    """The first rows, in which a slow loader may still live on what it loaded during warm-up."""
    if not run.matters(run.mean.get("input", 0.0)) or run.data.width > 1:
        return 0
    # A profile does not say how many workers there are.
    workers = run.setting("loader.num_workers") or limits.USUAL_WORKERS * (run.source == "profiler")
    return min(int(limits.PREFETCHED_STEPS * workers), len(run.data.series) // 3)


def _rows(run: Evidence, budget: Budget) -> pl.DataFrame:
    """The series as `ms` and its phases, without the time that has another explanation."""
    series = run.data.series
    straggling = pl.lit(0.0)
    if budget.straggling is not None:
        series = series.join_asof(
            budget.straggling, on="step", by="attempt", strategy="nearest", check_sortedness=False
        )
        straggling = pl.col("ms").fill_null(0.0).clip(lower_bound=0)
    phases = {p: pl.col(f"{p}_ms").fill_null(0.0) for p in run.mean if p not in _EXPLAINED}
    if "sync" in phases:
        phases["sync"] = (phases["sync"] - straggling).clip(lower_bound=0)
    explained = pl.sum_horizontal(f"{phase}_ms" for phase in _EXPLAINED)
    return series.select(
        "attempt",
        "step",
        work=pl.col("tokens" if series["tokens"].count() else "samples").cast(pl.Float64),
        ms=(pl.col("wall_ms") - explained - straggling).clip(lower_bound=0),
        **{phase: value for phase, value in phases.items() if run.mean[phase]},
    )


def _evened(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows at the mean amount of work, if their time follows that from step to step."""
    ms, work = pl.col("ms"), pl.col("work")
    if rows["work"].null_count():
        return rows
    changing, link, slope = rows.select(
        changing=(work.diff() != 0).mean(),
        link=pl.corr(ms.diff(), work.diff()),
        slope=pl.cov(ms.diff(), work.diff()) / work.diff().var() / ms.mean(),
    ).row(0)
    if changing < 0.5 or not link >= limits.FOLLOWS_WORK:
        return rows
    expected = (1 + slope * (work - work.mean())).clip(lower_bound=limits.MIN_CHANGE)
    return rows.with_columns(pl.exclude("attempt", "step") / expected)


def _as_doubt(finding: Finding) -> Finding:
    why = f"{finding.why} A shared CPU alone can do that."
    advice = "To tell the job from the machine, record for more than two minutes."
    return replace(finding, severity="info", why=why, next=advice, lost_s=None, speedup=None)


def _during(rows: pl.DataFrame, change: Change) -> pl.Expr:
    """Selects the samples of the slow stretch."""
    step, steps = pl.col("step"), rows["step"]
    if change.cause == "gradual":
        return step.ge(steps[len(rows) // 2])
    start = change.after.start
    since = pl.col("attempt").eq(rows["attempt"][start]) & step.ge(steps[start])
    return since & step.le(steps[change.after[-1]]) if change.cause == "episode" else since


def _finding(
    run: Evidence,
    rows: pl.DataFrame,
    change: Change,
    growth: Growth,
    ms: float,
    waits: tuple[float, float] | None,
) -> Finding:
    first, last = rows.row(change.after.start, named=True), rows.row(change.after[-1], named=True)
    at = f"step {first['step']:,}"
    if rows["attempt"][0] != rows["attempt"][-1]:
        at += f" of attempt {first['attempt']}"
    rise = percent(growth.after_ms / growth.before_ms - 1)
    went = f"from {duration(growth.before_ms)} to {duration(growth.after_ms)} (+{rise})"
    if change.cause == "gradual":
        what, advice = f"Steps slowed gradually {went}.", "Look for what grows as the run goes on."
    elif change.cause == "step_change":
        what, advice = f"At {at}, steps jumped {went}.", f"Find out what changed at {at}."
    else:
        what = f"At {at}, steps went {went}, and recovered after step {last['step']:,}."
        advice = "Find out what else the job, or its host, was doing then."
    phase = growth.phase if run.compute_known or growth.phase != "other" else None
    where = phase and f"It grew most in {phase_name(phase)}, by {duration(growth.phases[phase])}."
    steadied = "That allows for changes in the CPU's own speed." if growth.steadied else None
    reason = run.throttling(_during(rows, change)) if phase in COMPUTE else None
    if reason:
        hint = "Check the GPU's cooling and power limit."
    elif waits:
        usual, then = map(percent, waits)
        reason = f"The wait for a core rose from {usual} to {then} of the time."
        hint = CONTENTION_ADVICE
    elif phase in _ADVICE:
        hint = _ADVICE[phase]
    elif not rows["work"].count() and change.cause != "episode":
        hint = "If batches or sequences grow by design, record samples or tokens to allow for it."
    else:
        hint = None
    span = rows.select(pl.max("step") - pl.min("step")).item()
    return run.loss(
        "SLOWDOWN",
        change.cause,
        ms,
        sentences(what, where, steadied, reason),
        sentences(advice, hint),
        onset_step=None if change.cause == "gradual" else first["step"],
        location=run.location(phase) if phase in ("input", "other") else None,
        sql=queries.timings_over_time(phase, span // 25),
        phase=phase,
    )
