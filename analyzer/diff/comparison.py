"""Compares two sets of summaries. Nothing else of a run is read, so a stored one is as good."""

import math
from dataclasses import dataclass
from statistics import median, median_low

from traceml.analyzer.diff import details, gates, phases, sentences, timing
from traceml.analyzer.diff.result import (
    SCHEMA_VERSION,
    Comparison,
    Diff,
    Interval,
    Side,
    Statuses,
    StepChange,
    Throughput,
    Verdict,
)
from traceml.analyzer.diff.thresholds import LEAST_STEPS, LEAST_STEPS_FOR_NO_CHANGE
from traceml.analyzer.diff.window import Runs, mean_ms, measure, shared_window
from traceml.analyzer.diff.work import Work, work_per_step
from traceml.analyzer.result import Summary
from traceml.errors import TraceMLError

_CHANGED = ("REGRESSION", "IMPROVEMENT")


@dataclass(frozen=True)
class Experiment:
    """One side: a run, or repeats of it."""

    name: str
    runs: tuple[Summary, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Limits:
    """Percentages. A floor of None takes the default for the evidence at hand."""

    noise_floor: float | None = None
    fail_above: float | None = None
    fail_memory_above: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                option = "--" + name.replace("_", "-")
                raise TraceMLError(
                    f"{option} is {value}. Give a percentage of 0 or more, such as 5."
                )


@dataclass(frozen=True)
class _Estimate:
    """The change in step time, and the runs as they were measured for it, if they could be."""

    old: Runs = ()
    new: Runs = ()
    interval: Interval | None = None
    obstacle: str = ""  # why there is no interval
    notes: tuple[str, ...] = ()


def compare_summaries(base: Experiment, head: Experiment, limits: Limits) -> Comparison:
    notes = [*base.notes, *head.notes]
    before, after = _usable("base", base, notes), _usable("head", head, notes)
    typical = _typical(before), _typical(after)
    work = work_per_step(before, after)
    # Where a step's work differs, the verdict and the gate judge time per unit of it.
    unlike_work = work if work and work.differs else None
    work_ratio = unlike_work.ratio if unlike_work else 1.0
    estimate = _estimate(before, after, work, limits.noise_floor)
    old, new = estimate.old, estimate.new
    step = _step_change(before, after, estimate)
    throughput = _throughput(step, work)

    judged = estimate.interval and _divided(estimate.interval, work_ratio)
    verdict: Verdict = "INCONCLUSIVE"
    reason, steps = estimate.obstacle, min((run.steps for run in (*old, *new)), default=0)
    if judged:
        verdict, reason = timing.judge(judged, steps, limits.noise_floor or 0.0)
    alike = verdict in _CHANGED and not unlike_work and timing.may_be_the_machine(old, new)
    if alike:
        verdict, reason = "INCONCLUSIVE", sentences.MOVED_ALIKE

    changes = phases.phase_changes(old, new) if old else {}
    own = phases.user_phase_changes(old, new)
    deltas = {} if sentences.unlike_clocks(*typical) else phases.deltas(changes, work_ratio)
    changed = verdict in _CHANGED
    cause = phases.cause(deltas, old, new) if changed else None
    repeated = timing.are_repeated(old, new)
    # A small phase can change plainly while the noise of the large ones hides that in the step.
    hidden = (
        phases.beyond_noise(old, new)
        if repeated and deltas and not (changed or unlike_work)
        else []
    )
    broken = sentences.breakage("base", base.runs), sentences.breakage("head", head.runs)
    why = [
        reason,
        sentences.how_much(step, throughput if unlike_work else None, repeated),
        sentences.where(cause, changes, own, unlike_work) if cause else "",
        "No one phase explains most of it." if changed and deltas and not cause else "",
        sentences.moved(deltas, step.base_ms or 0.0) if verdict != "INCONCLUSIVE" else "",
        *(sentences.stands_out(name, changes[name]) for name in hidden if name in changes),
        *broken,
    ]
    notes = [
        sentences.unlike_work(unlike_work) if unlike_work else "",
        *estimate.notes,
        *notes,
        *sentences.gaps("base", base.runs),
        *sentences.gaps("head", head.runs),
        *sentences.unlike_measures(*typical),
    ]

    memory = details.memory_changes(before, after)
    # A broken head cannot pass a gate. A base that was only stopped early is still a baseline.
    doubt = broken[1] or ("" if all(summary.run.complete for summary in before) else broken[0])
    checks = []
    if limits.fail_above is not None:
        what = f"Time per {unlike_work.unit[:-1]}" if unlike_work else "Step time"
        change = None if step.change_pct is None else (100 + step.change_pct) / work_ratio - 100
        # Runs too noisy for a verdict still pass a limit that is above all of their interval.
        roomy = judged and judged[1] <= limits.fail_above
        unsure = "" if roomy and steps >= LEAST_STEPS_FOR_NO_CHANGE else reason
        # Without an interval the gate is undecided, as it must be if the machine may be the cause.
        interval = None if alike and not roomy else judged
        checks.append(gates.time_gate(limits.fail_above, change, interval, what, unsure or doubt))
    if limits.fail_memory_above is not None:
        checks.append(gates.memory_gate(limits.fail_memory_above, memory, doubt))

    diff = Diff(
        schema=SCHEMA_VERSION,
        verdict=verdict,
        why=" ".join(filter(None, why)),
        basis="throughput" if unlike_work else "step_time",
        base=_side(base.name, before, old),
        head=_side(head.name, after, new),
        step_time=step,
        throughput=throughput,
        phases=changes,
        cause=cause,
        user_phases=own,
        diagnosis=Statuses(details.status(before), details.status(after)),
        findings=details.finding_changes(before, after),
        locations=details.location_changes(before, after, step.base_ms) if step.base_ms else (),
        layers=details.layer_changes(*typical),
        memory=memory,
        skew_pct=details.pair(before, after, details.skew_pct),
        startup_s=details.pair(before, after, details.startup_s),
        environment=details.setting_changes(before, after),
        gates=tuple(checks),
        notes=tuple(dict.fromkeys(filter(None, notes))),
    )
    return Comparison(diff, *typical)


def _estimate(
    before: list[Summary], after: list[Summary], work: Work | None, floor: float | None
) -> _Estimate:
    obstacle = (
        sentences.too_short("base", min(map(_steps, before)))
        or sentences.too_short("head", min(map(_steps, after)))
        or ("" if work else sentences.unlike_ranks(_typical(before), _typical(after)))
    )
    summaries = [*before, *after]
    if not all(map(_steps, summaries)):
        return _Estimate(obstacle=obstacle)
    same_work = not (work and work.differs)
    window = shared_window(summaries) if same_work else None
    measured = measure(summaries, window)
    if not all(run.wall_ms > 0 for run in measured):
        timeless = "The steps that the runs share took no time in one of them."
        return _Estimate(obstacle=obstacle or timeless)
    old: Runs = measured[: len(before)]
    new: Runs = measured[len(before) :]
    compared = sentences.steps_compared(summaries, window)
    if obstacle:
        return _Estimate(old, new, None, obstacle, (compared,))
    floor = timing.default_floor(old, new) if floor is None else floor
    interval = timing.change_interval(old, new, floor)
    return _Estimate(old, new, interval, "", (sentences.evidence(old, new, floor), compared))


def _steps(summary: Summary) -> int:
    time = summary.step_time
    return time.steps if time.mean_ms else 0


def _usable(name: str, side: Experiment, notes: list[str]) -> list[Summary]:
    """The repeats, less any that stopped so early that it would cut all the others short."""
    least = max(LEAST_STEPS, median(map(_steps, side.runs)) / 2)
    kept = [summary for summary in side.runs if _steps(summary) >= least]
    if kept and len(kept) < len(side.runs):
        short = ", ".join(summary.run.name for summary in side.runs if _steps(summary) < least)
        notes.append(f"Left out of the {name}, for having too few steps: {short}.")
    return kept or list(side.runs)


def _typical(side: list[Summary]) -> Summary:
    ordered = sorted(side, key=lambda summary: summary.step_time.mean_ms or 0.0)
    return ordered[(len(ordered) - 1) // 2]


def _step_change(before: list[Summary], after: list[Summary], estimate: _Estimate) -> StepChange:
    base_ms = mean_ms(estimate.old) if estimate.old else _typical(before).step_time.mean_ms
    head_ms = mean_ms(estimate.new) if estimate.new else _typical(after).step_time.mean_ms
    return StepChange(
        base_ms=base_ms,
        head_ms=head_ms,
        change_pct=100 * (head_ms / base_ms - 1) if base_ms and head_ms else None,
        interval_pct=estimate.interval,
        base_tails=phases.tails([summary.step_time for summary in before]),
        head_tails=phases.tails([summary.step_time for summary in after]),
    )


def _throughput(step: StepChange, work: Work | None) -> Throughput | None:
    if not (work and step.base_ms and step.head_ms):
        return None
    before, after = 1000 * work.base / step.base_ms, 1000 * work.head / step.head_ms
    interval = None
    if step.interval_pct:
        most, least = (100 * (100 * work.ratio / (100 + end) - 1) for end in step.interval_pct)
        interval = least, most
    return Throughput(work.unit, before, after, 100 * (after / before - 1), interval)


def _divided(interval: Interval, ratio: float) -> Interval:
    low, high = ((100 + end) / ratio - 100 for end in interval)
    return interval if ratio == 1 else (low, high)


def _side(name: str, summaries: list[Summary], runs: Runs) -> Side:
    steps = [run.steps for run in runs] or [_steps(summary) for summary in summaries]
    return Side(name, len(summaries), median_low(steps), _typical(summaries).run.ranks)
