"""Whether the step time changed: the estimate, its interval and the verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from traceml.analyzer.diff import noise
from traceml.analyzer.diff.pace import MATERIAL_SHARE, PLAIN_ERRORS, machine_pace, without_pace_ms
from traceml.analyzer.diff.result import Interval, Verdict
from traceml.analyzer.diff.window import Runs, mean_ms
from traceml.analyzer.formatting import plural
from traceml.analyzer.result import Summary
from traceml.format.schema import PHASES

Unit = Literal["samples", "tokens"]

# Fewer steps have no usable spread. A profiler's usual window is just above this.
LEAST_STEPS = 5
# A few steps can show a large change, but may miss a stall that recurs, so they cannot show none.
LEAST_STEPS_FOR_NO_CHANGE = 20
# An interval that holds both no change and a change this large has shown neither.
WIDEST_NO_CHANGE_PCT = 25.0
# Identical runs on dedicated GPUs differ by up to 1%, in ways that their steps do not show.
FLOOR_ONE_RUN_PCT = 2.0
# Repeats measure that difference. What is left is what one batch of runs shares, such as its day.
FLOOR_REPEATS_PCT = 0.2
# With nothing but two means, the floor is the whole interval.
FLOOR_MEANS_PCT = 5.0
# Short last batches and random lengths move the mean work per step by less than this.
_SAME_WORK = 0.02
# Phases that the program schedules. A machine's bad luck does not double them.
_SCHEDULED = ("checkpoint", "eval", "compile")
_SCHEDULED_FACTOR = 2.0
# What traceml-ai's step time may leave out.
_BETWEEN_STEPS = ("checkpoint", "eval", "gc", "other")


@dataclass(frozen=True)
class Work:
    """Samples or tokens per step, of all ranks together."""

    unit: Unit
    base: float
    head: float
    assumed: bool = False  # from the loader's batch size, because nothing was counted

    @property
    def ratio(self) -> float:
        return self.head / self.base

    @property
    def differs(self) -> bool:
        return abs(math.log(self.ratio)) > _SAME_WORK


def world_size(summary: Summary) -> int:
    return summary.run.ranks + len(summary.ranks.missing)


def work_per_step(base: Sequence[Summary], head: Sequence[Summary]) -> Work | None:
    def counted(summary: Summary, unit: Unit) -> float:
        # Work that is summed over only some of the ranks would pass for a smaller batch.
        if summary.ranks.missing or (summary.run.ranks > 1 and not summary.run.complete):
            return 0.0
        time = summary.step_time
        rate = time.tokens_per_s if unit == "tokens" else time.samples_per_s
        return (rate or 0.0) * (time.mean_ms or 0.0) / 1000

    def configured(summary: Summary) -> float:
        size = summary.environment.get("loader.batch_size", "")
        return int(size) * world_size(summary) if size.isdecimal() else 0

    unit: Unit
    for unit in ("tokens", "samples"):
        counts = [[counted(summary, unit) for summary in side] for side in (base, head)]
        if min(counts[0] + counts[1]) > 0:
            return Work(unit, fmean(counts[0]), fmean(counts[1]))
    counts = [[configured(summary) for summary in side] for side in (base, head)]
    if min(counts[0] + counts[1]) > 0:
        work = Work("samples", fmean(counts[0]), fmean(counts[1]), assumed=True)
        return work if work.differs else None
    return None


def default_floor(base: Runs, head: Runs) -> float:
    if len(base) > 1 and len(head) > 1:
        return FLOOR_REPEATS_PCT
    return FLOOR_ONE_RUN_PCT if any(run.slices for run in (*base, *head)) else FLOOR_MEANS_PCT


def change_interval(base: Runs, head: Runs, floor_pct: float) -> tuple[Interval, str]:
    """The interval for the percent change in mean step time, and any assumption that it makes."""
    floor = math.log1p(floor_pct / 100)
    base_means, head_means = ([run.wall_ms for run in side] for side in (base, head))
    ratios, note = [mean_ms(head) / mean_ms(base)], ""
    repeated = len(base) > 1 and len(head) > 1
    if repeated:
        half_width = noise.between_runs(base_means, head_means)
    else:
        half_width = _from_steps(base, head)
        if len(repeats := max(base_means, head_means, key=len)) > 1:
            half_width = max(half_width, noise.one_more_run(repeats))
        pace = machine_pace(base, head)
        ratios.append(without_pace_ms(base, head, pace) / mean_ms(base))
        if abs(math.log(pace)) > math.log1p(FLOOR_ONE_RUN_PCT / 100):
            note = (
                f"Every compute phase moved the same way by about {abs(pace - 1):.0%}, as when a "
                "CPU is shared or throttled. The interval allows for that; repeats settle it."
            )
    if bool(base[0].slices) != bool(head[0].slices):
        # One side leaves out time between steps, and the other's could be any part of this much.
        ratios.append(_inside_steps_ms(head) / _inside_steps_ms(base))
    low = noise.interval(min(ratios), half_width + floor)[0]
    high = noise.interval(max(ratios), half_width + floor)[1]
    if repeated and len(ratios) == 1:
        return _narrowed((low, high), base, head, floor_pct)
    return (low, high), note if low <= 0 <= high else ""


def _narrowed(whole: Interval, base: Runs, head: Runs, floor_pct: float) -> tuple[Interval, str]:
    """Raise the end of an interval that is nearer to zero, when single phases plainly changed.

    A noisy machine blurs every phase in proportion, so a change that sits in one phase stands out
    there long before it does in the whole step. The far end, which a gate needs to pass, stays.
    """
    step_ms = mean_ms(base)
    measured = 100 * (mean_ms(head) / step_ms - 1)

    def change(phases: list[str]) -> tuple[float, float]:
        before, after = (
            [100 * sum(run.times[phase] for phase in phases) / step_ms for run in side]
            for side in (base, head)
        )
        return fmean(after) - fmean(before), noise.between_means(before, after)

    known = [phase for phase in PHASES if all(phase in run.times for run in (*base, *head))]
    changes = {phase: change([phase]) for phase in known}
    plain = [name for name, (delta, error) in changes.items() if abs(delta) > PLAIN_ERRORS * error]
    # Whatever may have given the time back counts too, on much less evidence.
    against = [
        name
        for name, (delta, error) in changes.items()
        if -delta * measured > error * abs(measured)
    ]
    if not plain or not measured:
        return whole, ""
    delta, error = change(list({*plain, *against}))
    sign = math.copysign(1, measured)
    # The other phases are only taken to be level, so half of the measured change is left to them.
    near = min(sign * delta - error, abs(measured) / 2) - floor_pct
    low, high = whole
    if near < max(100 * MATERIAL_SHARE / 2, low if sign > 0 else -high):
        return whole, ""
    note = (
        f"The change in {' and '.join(plain)} is far beyond noise, and the other phases are taken "
        f"to be level. Whole steps alone give {low:+.1f}% to {high:+.1f}%."
    )
    return ((near, high) if sign > 0 else (low, -near)), note


def judge(interval: Interval, steps: int, chosen_floor_pct: float) -> tuple[Verdict, str]:
    """The verdict on an interval for time per unit of work and, if INCONCLUSIVE, the reason."""
    low, high = interval
    if low > 0:
        return "REGRESSION", ""
    if high < 0:
        return "IMPROVEMENT", ""
    if steps < LEAST_STEPS_FOR_NO_CHANGE:
        return "INCONCLUSIVE", (
            f"Only {plural(steps, 'step')} can be compared, which is too few to rule out a change. "
            f"Record at least {LEAST_STEPS_FOR_NO_CHANGE} after warm-up."
        )
    # A floor that the user chose is no sign of noisy data. It widens the interval, and lets a
    # change of its own size pass.
    widest = (1 + WIDEST_NO_CHANGE_PCT / 100) * (1 + chosen_floor_pct / 100) ** 2
    if max(1 + high / 100, 100 / (100 + low)) > widest:
        return "INCONCLUSIVE", (
            "The runs are too noisy to tell a large change from none. "
            "Record more steps, or a folder of repeats for each side."
        )
    return "NO CHANGE", ""


def _inside_steps_ms(runs: Runs) -> float:
    wall = mean_ms(runs)
    between = sum(mean_ms(runs, phase) for phase in _BETWEEN_STEPS) if runs[0].slices else 0.0
    return wall - between if between < wall else wall


def _from_steps(base: Runs, head: Runs) -> float:
    # A new checkpoint falls in a few slices, and would pass for noise however much it costs.
    scheduled = _rescheduled(base, head)
    base_slices, head_slices = _slices(base, scheduled), _slices(head, scheduled)
    if base_slices and head_slices:
        return noise.within_runs(base_slices, head_slices)
    # A side without steps is taken to be as noisy as the other.
    known = base_slices or head_slices
    return math.sqrt(2) * noise.within_runs([1.0] * len(known), known) if known else 0.0


def _slices(runs: Runs, without: set[str]) -> list[float]:
    return [
        fmean(times["wall"] - sum(times.get(phase, 0.0) for phase in without) for times in same)
        for same in zip(*(run.slices for run in runs), strict=False)
    ]


def _rescheduled(base: Runs, head: Runs) -> set[str]:
    """Phases that grew or shrank by a multiple, on a schedule or in a pattern that was found."""
    findings = [finding for run in (*base, *head) for finding in run.summary.findings]
    patterned = [f.phase for f in findings if f.phase and (f.period_steps or f.onset_step)]
    changed = set()
    for phase in (*_SCHEDULED, *patterned):
        less, more = sorted((mean_ms(base, phase), mean_ms(head, phase)))
        if more > _SCHEDULED_FACTOR * less and all(phase in run.times for run in (*base, *head)):
            changed.add(phase)
    return changed
