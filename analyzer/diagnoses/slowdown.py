"""SLOWDOWN: steps that got slower, at once, by degrees or for a while."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import machine, sql
from traceml.analyzer.diagnoses.evidence.budget import UNKNOWN, WAITING, Budget
from traceml.analyzer.diagnoses.evidence.cores import CONTENTION_ADVICE
from traceml.analyzer.diagnoses.evidence.machine import Step
from traceml.analyzer.diagnoses.evidence.rises import Rise, find_rises, rhythm
from traceml.analyzer.diagnoses.evidence.run import (
    COMPUTE,
    SCHEDULED,
    Evidence,
    phase_name,
    sentences,
)
from traceml.analyzer.formatting import duration, percent
from traceml.analyzer.result import Finding

# These name their own cause, which outranks the slowdown that they make.
_EXPLAINED = (*SCHEDULED, "gc")
_ADVICE = {
    "input": "Check the storage, the loader's workers, and whether the data differs there.",
    "sync": "Check the network, and what else was using it.",
    "other": "A list that is rescanned, or logging that starts late, would do that.",
}
_PARTS = 8  # a slow stretch is costed in this many, since its level may change


@dataclass(frozen=True)
class _Loss:
    rise: Rise
    factor: float  # by which steps got longer
    phases: dict[str, float]  # the growth of each phase that grew
    ms: float  # what it costs the mean step
    alike: bool  # all phases moved alike

    @property
    def phase(self) -> str | None:
        return max(self.phases, key=self.phases.__getitem__, default=None)


def slowdown(run: Evidence, budget: Budget) -> Iterator[Finding]:
    rows = _rows(run, budget)[_prefetched(run) :]
    if len(rows) < limits.TREND_STEPS or not run.enough_steps:
        return
    rows = _at_mean_work(rows)
    for loss in _worth_listing(run, _losses(run, rows)):
        waits = _rising_contention(run, rows, loss)
        if waits and waits[0] >= limits.CONTENDED_BY_OTHERS:
            continue  # it comes and goes with a contention that is reported as a whole
        if run.short_on_cpu and (loss.alike or not run.matters(2 * loss.ms)) and not waits:
            yield machine.as_doubt(_finding(run, rows, loss, None))
            continue
        grown = loss.phases or {UNKNOWN: 1.0}
        taken = sum(budget.take(loss.ms * ms / sum(grown.values()), p) for p, ms in grown.items())
        if taken := taken + budget.take(loss.ms - taken, WAITING):
            budget.has_contention &= waits is None
            yield _finding(run, rows, replace(loss, ms=taken), waits)


def _prefetched(run: Evidence) -> int:
    """The first rows, in which a slow loader may still live on what it loaded during warm-up."""
    if not run.matters(run.mean.get("input", 0.0)) or run.data.width > 1:
        return 0
    most = len(run.data.series) // 3
    # A profile does not say how many workers there are.
    workers = run.setting("loader.num_workers") or 0
    return most if run.source == "profiler" else min(int(limits.PREFETCHED_STEPS * workers), most)


def _rows(run: Evidence, budget: Budget) -> pl.DataFrame:
    """The series as `work`, `ms` and its phases, without the time that has another explanation."""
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


def _at_mean_work(rows: pl.DataFrame) -> pl.DataFrame:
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


def _losses(run: Evidence, rows: pl.DataFrame) -> list[_Loss]:
    plain = _weigh(run, rows, find_rises(rows["ms"]), own=False)
    if not run.short_on_cpu:
        return plain
    # The machine's changes of speed can bury the shape of one phase's rise.
    own = _weigh(run, rows, find_rises(machine.at_one_speed(rows)), own=True)

    def repeats(loss: _Loss, other: _Loss) -> bool:
        ours, theirs = loss.rise.changing, other.rise.changing
        return ours.start < theirs.stop and theirs.start < ours.stop and loss.ms < 2 * other.ms

    plain = [loss for loss in plain if not any(repeats(loss, other) for other in own)]
    # A rise that stays beside one of a single phase is far the larger, and includes it.
    return plain + [
        loss
        for loss in own
        if not any(
            p.rise.cause == loss.rise.cause and repeats(loss, p) and not p.alike for p in plain
        )
    ]


def _weigh(run: Evidence, rows: pl.DataFrame, rises: list[Rise], *, own: bool) -> list[_Loss]:
    """The rises that are losses. With `own`, only what the machine's speed does not explain."""
    losses = []
    rounds = pl.exclude("attempt", "step").rolling_mean(
        rhythm(rows["ms"]), center=True, min_samples=1
    )
    rows = rows.with_columns(rounds)
    for rise in rises:
        before, slow = _typical(rows, rise.before), rise.during
        extra_ms, grown, alike = _growth(before, after := _typical(rows, rise.after), own)
        usual_ms = max(after["ms"] - extra_ms, before["ms"])
        if not 0 < limits.MIN_CHANGE * usual_ms <= extra_ms:
            continue
        # Steps that settle lower again lose less than the first did.
        cuts = sorted({slow.start + len(slow) * part // _PARTS for part in range(_PARTS + 1)})
        parts = (_growth(before, _typical(rows, range(*part)), own)[0] for part in pairwise(cuts))
        ms = min(max(fmean(parts), 0.0), extra_ms) * len(slow) / len(run.data.series)
        losses.append(_Loss(rise, 1 + extra_ms / usual_ms, grown, ms, alike))
        # A drift, which comes last, is what remains without the others.
        inside = pl.int_range(pl.len()).is_between(slow[0], slow[-1])
        moved = {"ms": extra_ms, **grown}
        rows = rows.with_columns(pl.col(name) - by * inside for name, by in moved.items())
    return losses


def _growth(before: Step, after: Step, own: bool) -> tuple[float, dict[str, float], bool]:
    """The growth of a step and of its phases, and whether they moved alike."""
    # More work takes longer, except in the optimizer, whose time follows the weights.
    more = max(after["work"] / before["work"], 1.0) if before["work"] else 1.0
    due = {name: ms if name == "optimizer" else ms * more for name, ms in before.items()}
    extra_ms = after["ms"] - due.pop("ms")
    del due["work"]
    if own:
        grown = machine.own_growth(due, after)
        return sum(grown.values()), grown, False
    grown = {phase: after[phase] - due[phase] for phase in due if after[phase] > due[phase]}
    return extra_ms, grown, machine.moved_alike(due, after)


def _typical(rows: pl.DataFrame, stretch: range) -> dict[str, float]:
    medians = rows[stretch.start : stretch.stop].drop("attempt", "step").median().row(0, named=True)
    return {name: value or 0.0 for name, value in medians.items()}


def _worth_listing(run: Evidence, losses: list[_Loss]) -> list[_Loss]:
    lasting = [loss for loss in losses if loss.rise.cause != "episode" and loss.ms]
    episodes = [loss for loss in losses if loss.rise.cause == "episode"]
    if len(episodes) > limits.REPEATS:
        # So many are a pattern, which the rules for these phases describe better.
        episodes = [loss for loss in episodes if loss.phase not in _ADVICE]
    # A CPU has slow spells of its own all the time.
    least = run.thresholds.warning if run.short_on_cpu else limits.MIN_EPISODE_SHARE
    costly = [loss for loss in episodes if loss.ms >= least * run.wall_ms]
    return lasting + sorted(costly, key=lambda loss: -loss.ms)[: limits.REPEATS]


def _between(rows: pl.DataFrame, stretch: range, width: int) -> str:
    """The SQL condition for the steps of a stretch of rows."""
    (first_attempt, first), (last_attempt, last) = (
        rows.select("attempt", "step").row(row) for row in (stretch[0], stretch[-1])
    )
    last = (last // width + 1) * width - 1
    if first_attempt == last_attempt:
        return f"attempt = {first_attempt} and step between {first} and {last}"
    return (
        f"(attempt = {first_attempt} and step >= {first} or attempt = {last_attempt} and "
        f"step <= {last} or attempt > {first_attempt} and attempt < {last_attempt})"
    )


def _slow_steps(run: Evidence, rows: pl.DataFrame, rise: Rise) -> str:
    later = rise.during[len(rise.during) // 2 :]
    return _between(rows, later if rise.cause == "gradual" else rise.during, run.data.width)


def _rising_contention(
    run: Evidence, rows: pl.DataFrame, loss: _Loss
) -> tuple[float, float] | None:
    """The usual wait for a core and that in the slow steps, if it explains most of the loss."""
    if run.on_gpu or loss.phase not in COMPUTE or "thread_runqueue_percent" not in run.readings:
        return None
    wait = pl.col("thread_runqueue_percent") / 100
    slow = pl.sql_expr(_slow_steps(run, rows, loss.rise))
    samples = run.data.system.filter("steady")
    usual, then = samples.select(a=wait.filter(~slow).median(), b=wait.filter(slow).median()).row(0)
    if usual is None or then is None or then < limits.CONTENDED_BY_OTHERS:
        return None
    # Work takes 1 / (1 - wait) times as long as it would alone.
    return (usual, then) if 1 - usual >= (1 - then) * (1 + loss.factor) / 2 else None


def _measured(
    run: Evidence, rows: pl.DataFrame, rise: Rise, timings: list[str]
) -> tuple[list[tuple[float, float]], str]:
    """The median of each timing before and after, as it was measured, and a query for those."""
    width = run.data.width
    steps = width * rhythm(rows["ms"])  # short and long steps are averaged first
    weight = pl.col("steps") * pl.col("ranks")
    means = [(pl.col(f"{t}_ms").fill_null(0) * weight).sum() / weight.sum() for t in timings]
    figures, queries = [], []
    for name, stretch in (("before", rise.before), ("after", rise.after)):
        within = _between(rows, stretch, width)
        rounds = run.data.series.filter(pl.sql_expr(within))
        rounds = rounds.group_by("attempt", pl.col("step") // steps).agg(means)
        figures.append(rounds.drop("attempt", "step").median().row(0))
        inner = ", ".join(f"avg(coalesce({t}_ms, 0)) as {t}_ms" for t in timings)
        outer = ", ".join(f"median({t}_ms) as {t}_{name}_ms" for t in timings)
        group = "step" if steps == 1 else f"step // {steps}"
        queries.append(
            f"select {outer} from (select {inner} {sql.steady(within)} group by attempt, {group})"
        )
    query = f"select *, wall_after_ms / wall_before_ms - 1 as rise_share {sql.together(*queries)}"
    return list(zip(*figures, strict=True)), query


def _finding(
    run: Evidence, rows: pl.DataFrame, loss: _Loss, waits: tuple[float, float] | None
) -> Finding:
    rise = loss.rise
    phase = loss.phase if run.compute_known or loss.phase != "other" else None
    first, last = rows.row(rise.during[0], named=True), rows.row(rise.during[-1], named=True)
    at = f"step {first['step']:,}"
    if rows["attempt"][0] != rows["attempt"][-1]:
        at += f" of attempt {first['attempt']}"
    ((old, new), *of_phase), query = _measured(run, rows, rise, ["wall", *filter(None, [phase])])
    went = f"from {duration(old)} to {duration(new)}"
    went += f" (+{percent(new / old - 1)})" if new > old > 0 else ""
    where = "No one phase stands out." if loss.alike and run.short_on_cpu and phase else None
    if phase and not where:
        where = f"Time in {phase_name(phase)} went from {' to '.join(map(duration, of_phase[0]))}."
    # A drift that is under way within the first few rows has no onset.
    from_start = rise.cause == "gradual" and rise.during.start < limits.TREND_STEPS
    onset_step = None if from_start else first["step"]
    if rise.cause == "gradual":
        since = "" if onset_step is None else f"from about {at} on, "
        what = f"{since}steps {'slowed gradually' if new > old else 'went'} {went}."
        advice = "Look for what grows as the run goes on."
    elif rise.cause == "step_change":
        what = f"At {at}, steps {'jumped' if new > old else 'went'} {went}."
        advice = f"Find out what changed at {at}."
    else:
        what = f"At {at}, steps went {went}, and recovered after step {last['step']:,}."
        advice = "Find out what else the job, or its host, was doing then."
    slow = _slow_steps(run, rows, rise)
    reason = run.throttling(pl.sql_expr(slow)) if phase in COMPUTE else None
    hint = _ADVICE.get(phase or "")
    if reason:
        hint = "Check the GPU's cooling and power limit."
    elif waits:
        reason = f"The wait for a core rose from {' to '.join(map(percent, waits))} of the time."
        hint, wait = CONTENTION_ADVICE, "median(thread_runqueue_percent)"
        query = sql.together(
            query,
            f"select {wait} filter (not ({slow})) as usual_wait_percent, {wait} filter ({slow}) "
            f"as slow_wait_percent from system where {run.data.steady_steps}",
        )
    elif not hint and not rows["work"].count() and rise.cause != "episode":
        hint = "If batches or sequences grow by design, record samples or tokens to allow for it."
    return run.loss(
        "SLOWDOWN",
        rise.cause,
        loss.ms,
        sentences(what, where, reason),
        sentences(advice, hint),
        onset_step=onset_step,
        location=run.location(phase) if phase in ("input", "other") else None,
        sql=query,
        phase=phase,
    )
