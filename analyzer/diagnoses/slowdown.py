"""SLOWDOWN: steps that got slower, at once, by degrees or for a while."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses import thresholds as limits
from traceml.analyzer.diagnoses.budget import UNKNOWN, WAITING, Budget
from traceml.analyzer.diagnoses.evidence import (
    COMPUTE,
    SCHEDULED,
    Evidence,
    phase_name,
    sentences,
)
from traceml.analyzer.diagnoses.levels import Change, find_changes
from traceml.analyzer.diagnoses.stalls import floor
from traceml.analyzer.render.plain import duration, percent, plural
from traceml.analyzer.result import Finding

# These name their own cause, which outranks the slowdown that they make.
_EXPLAINED = (*SCHEDULED, "gc")
_ADVICE = {
    "input": "Check the storage, the loader's workers, and whether the data differs there.",
    "sync": "Check the network, and what else was using it.",
    "other": "Look for work that grows or starts late, such as a list that is rescanned.",
}


@dataclass(frozen=True)
class _Growth:
    """The typical step in two stretches of rows."""

    before_ms: float
    after_ms: float
    extra_ms: float  # the part of the difference that is a loss
    phases: dict[str, float]  # growth of each phase that grew

    @property
    def phase(self) -> str | None:
        return max(self.phases, key=self.phases.__getitem__, default=None)


def slowdown(run: Evidence, budget: Budget) -> Iterator[Finding]:
    if len(run.data.series) < limits.MIN_DRIFT_STEPS:
        return
    rows = _rows(run, budget)
    if mover := _lone_mover(run, rows):
        # What the other phases did meanwhile was the machine, and would only blur the shape.
        rows = rows.with_columns(ms=pl.col(mover) + (pl.col("ms") - pl.col(mover)).mean())
    changes = [(c, g) for c in find_changes(rows["ms"]) if (g := _growth(run, rows, c, mover))]
    jumps = [(c, g) for c, g in changes if c.cause == "step_change"]
    episodes = [(c, g) for c, g in changes if c.cause == "episode"]
    found = []
    for change, growth in jumps:
        lasts = range(change.after.start, len(rows))
        found.append((change, growth, growth.extra_ms * len(lasts) / len(rows), 1))
    if 0 < len(episodes) <= limits.MOST_EPISODES:
        costs = [growth.extra_ms * len(change.after) / len(rows) for change, growth in episodes]
        if sum(costs) >= min(limits.MIN_EPISODE_SHARE, run.thresholds.warning) * run.wall_ms:
            found.append((*episodes[costs.index(max(costs))], sum(costs), len(episodes)))
    if drift := _drift(run, rows, changes, mover):
        found.append((*drift, 1))
    for change, growth, ms, times in found:
        if run.wanders and not run.matters(ms):
            continue
        grown = growth.phases or {UNKNOWN: 1.0}
        shares = {phase: ms * part / sum(grown.values()) for phase, part in grown.items()}
        taken = sum(budget.take(part, phase) for phase, part in shares.items())
        taken += budget.take(ms - taken, WAITING)
        if taken:
            yield _finding(run, rows, change, growth, taken, times)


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


def _lone_mover(run: Evidence, rows: pl.DataFrame) -> str | None:
    """On a machine whose speed wanders, the phase whose level moves far more than compute's."""
    phases = [phase for phase in run.mean if phase in rows.columns]
    if not run.wanders or len(phases) < 2:
        return None
    floors = rows.select(floor(pl.col("ms", *phases)))
    lows, highs = (floors.quantile(at).row(0, named=True) for at in (0.05, 0.95))
    moves = {p: highs[p] - lows[p] for p in phases}
    # A phase that moves more than the step does is a straggler's, which `ms` leaves out.
    most = 2 * (highs["ms"] - lows["ms"])
    felt = [p for p in phases if limits.MIN_CHANGE * lows["ms"] <= moves[p] <= most]
    top = max(felt, key=lambda p: moves[p] / max(lows[p], 1e-6), default=None)
    rest = [phase for phase in phases if phase in COMPUTE and phase != top]
    if top is None or top == "sync" or not rest:
        return None
    machine = sum(moves[p] for p in rest) / max(sum(lows[p] for p in rest), 1e-6)
    largest = 2 * moves[top] >= max(moves.values())
    return top if largest and moves[top] >= limits.ONE_PHASE_RATIO * machine * lows[top] else None


def _typical(rows: pl.DataFrame, stretch: range) -> dict[str, float]:
    """Means over a stretch, without its slowest tenth."""
    ms = pl.col("ms")
    kept = rows[stretch.start : stretch.stop].filter(ms <= ms.quantile(0.9, "lower"))
    means = kept.drop("attempt", "step").mean().row(0, named=True)
    return {name: value or 0.0 for name, value in means.items()}


def _growth(run: Evidence, rows: pl.DataFrame, change: Change, mover: str | None) -> _Growth | None:
    """How much slower the steps got, or None if that is too little, or no loss at all."""
    before, after = _typical(rows, change.before), _typical(rows, change.after)
    old, new = before.pop("ms"), after.pop("ms")
    old_work, new_work = before.pop("work"), after.pop("work")
    more_work = max(new_work / old_work, 1.0) if old_work else 1.0
    due = {phase: ms * more_work for phase, ms in before.items()}
    extra = new - old * more_work
    if old <= 0 or extra < limits.MIN_CHANGE * old * more_work:
        return None
    if extra < _uncertainty(rows, change) or not run.beyond_wander(
        due, after, limits.WANDER_OVER_TIME
    ):
        return None
    if change.cause == "step_change" and run.wanders and _seen_before(rows, change, old, new):
        return None
    grown = {phase: after[phase] - due[phase] for phase in due if after[phase] > due[phase]}
    if mover is not None:
        grown = {mover: grown[mover]} if mover in grown else {}
    return _Growth(old, new, extra, grown)


def _seen_before(rows: pl.DataFrame, change: Change, old: float, new: float) -> bool:
    """Whether the new level is an old one, so that what ended was a fast spell."""
    level = pl.col("ms").rolling_median(limits.STALL_WIDTH, center=True, min_samples=1)
    share = (
        rows.head(change.after.start)
        .select((level >= new - (new - old) * limits.RECOVERED).mean())
        .item()
    )
    return bool(share >= limits.SEEN_BEFORE)


def _uncertainty(rows: pl.DataFrame, change: Change) -> float:
    """The difference between the two stretches that chance could make, given the search."""
    variance = 0.0
    for stretch in (change.before, change.after):
        jitter = rows[stretch.start : stretch.stop].select(pl.col("ms").diff(2).abs().median())
        variance += (jitter.item() or 0.0) ** 2 / len(stretch)
    return float(limits.CHANGE_ERRORS * variance**0.5)


def _drift(
    run: Evidence, rows: pl.DataFrame, changes: list[tuple[Change, _Growth]], mover: str | None
) -> tuple[Change, _Growth, float] | None:
    """The rise from start to end that remains once jumps and episodes are taken out."""
    index = pl.int_range(pl.len())
    for change, known in changes:
        stop = change.after.stop if change.cause == "episode" else len(rows)
        inside = index.is_between(change.after.start, stop - 1)
        moved = {"ms": known.extra_ms, **known.phases}
        rows = rows.with_columns(pl.col(name) - ms * inside for name, ms in moved.items())
    count = len(rows)
    edge = max(count // 12, limits.STALL_WIDTH)
    change = Change("gradual", range(edge), range(count - edge, count))
    growth = _growth(run, rows, change, mover)
    if growth is None:
        return None
    parts = [range(count * part // 8, count * (part + 1) // 8) for part in range(8)]
    levels = [_typical(rows, part)["ms"] for part in parts]
    rise = growth.after_ms - growth.before_ms
    # A drift is under way in more than one place, and does not turn back for long.
    moves = [
        b - a for a, b in zip([growth.before_ms, *levels], [*levels, growth.after_ms], strict=True)
    ]
    places = sum(move > limits.DRIFT_MOVE * rise for move in moves)
    setback = -sum(min(move, 0) for move in moves)
    if places < limits.DRIFT_PLACES or setback > limits.DRIFT_SETBACK * rise:
        return None
    # The first stretch has risen already, by half of what it rises to the second.
    second = _typical(rows, range(edge, 2 * edge))["ms"]
    start = growth.before_ms - min(max(second - growth.before_ms, 0) / 2, limits.DRIFT_MOVE * rise)
    ms = (sum(levels) / len(levels) - start) * min(growth.extra_ms / rise, 1)
    return (change, growth, ms) if ms > 0 else None


def _finding(
    run: Evidence, rows: pl.DataFrame, change: Change, growth: _Growth, ms: float, times: int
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
        again = f" It happened {plural(times, 'time')}." if times > 1 else ""
        what = f"At {at}, steps went {went}, and recovered after step {last['step']:,}.{again}"
        advice = "Find out what else used the host, the storage or the network then."
    phase = growth.phase if run.compute_known or growth.phase != "other" else None
    where = phase and f"It grew most in {phase_name(phase)}, by {duration(growth.phases[phase])}."
    since = (pl.col("attempt") == first["attempt"]) & (pl.col("step") >= first["step"])
    if change.cause == "episode":
        since &= pl.col("step") <= last["step"]
    elif change.cause == "gradual":
        since = pl.col("step") >= rows["step"][len(rows) // 2]
    throttled = run.throttling(since) if phase in COMPUTE else None
    if throttled:
        hint = "Check the GPU's cooling and power limit."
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
        sentences(what, where, throttled),
        sentences(advice, hint),
        onset_step=None if change.cause == "gradual" else first["step"],
        location=run.location(phase) if phase in ("input", "other") else None,
        sql=queries.timings_over_time(phase, span // 25),
        phase=phase,
    )
