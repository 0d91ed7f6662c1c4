"""Tells a CPU that changed speed from code that did.

Neighbours and frequency scaling slow every phase by one factor. A change of code seldom does.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from traceml.analyzer.diff import noise
from traceml.analyzer.diff.window import Measured, Runs, mean_ms
from traceml.format.schema import PHASES

# A smaller share of the step is mostly jitter.
MATERIAL_SHARE = 0.02
# Every phase is tested, so one must be twice its 95% error from zero: about one chance in 500.
PLAIN_ERRORS = 2.0
# A CPU's speed moves by the first factor on any day, and by the second when a core is shared.
_USUAL_PACE, _MOST_PACE = 1.1, 1.9
# A slower CPU does not slow all phases equally: one may move this much more than another.
_UNEVEN_PACE = 1.25
# With two runs a side, an interval is too wide for any phase to stand out.
_LEAST_REPEATS = 3


def machine_pace(base: Runs, head: Runs) -> float:
    """The factor by which all compute on a CPU moved together, which may be the machine's doing."""
    if not _on_cpu((*base, *head)):
        return 1.0
    moves = [
        math.log(mean_ms(head, phase) / mean_ms(base, phase))
        for phase in ("forward", "backward", "optimizer")
        if min(mean_ms(side, phase) / mean_ms(side) for side in (base, head)) > MATERIAL_SHARE
    ]
    if len(moves) < 2 or min(moves) <= 0 <= max(moves):
        return 1.0
    sign = math.copysign(1, moves[0])
    # A larger model slows all compute too, but not the code around it.
    before, after = mean_ms(base, "other"), mean_ms(head, "other")
    around = max(sign * math.log(after / before), 0) if min(before, after) > 0 else 0
    most = min(around + math.log(_USUAL_PACE), math.log(_MOST_PACE))
    return math.exp(sign * min(fmean(map(abs, moves)), _UNEVEN_PACE * min(map(abs, moves)), most))


def without_pace_ms(base: Runs, head: Runs, pace: float) -> float:
    """The head's step, had no phase moved by what `pace` explains. A sleep does not move."""
    step_ms = mean_ms(head)
    for phase in PHASES:
        before, after = mean_ms(base, phase), mean_ms(head, phase)
        if min(before, after) > 0:
            step_ms -= after - after / sorted((1, after / before, pace))[1]
    return step_ms


def levelled(base: Runs, head: Runs) -> tuple[Runs, Runs, str] | None:
    """Repeats scaled to one speed of the machine, and the phase that then stands out.

    None unless the machine's noise hides a change in whole steps, and exactly one phase left its
    proportion to the others. Those others are then the measure of each run's speed.
    """
    runs = (*base, *head)
    if min(len(base), len(head)) < _LEAST_REPEATS or not _on_cpu(runs):
        return None
    known = [phase for phase in PHASES if all(run.times.get(phase, 0) > 0 for run in runs)]
    if len(known) < 3:  # of two phases, either may be the one that moved
        return None
    moves = _moves(base, head, known, PLAIN_ERRORS)
    material = [name for name, move in moves.items() if _share(base, name, move) > MATERIAL_SHARE]
    if not material:
        return None
    phase = max(material, key=lambda name: abs(moves[name]))
    rest = [name for name in known if name != phase]
    if any(
        _share(base, name, move) > MATERIAL_SHARE or abs(move) > abs(moves[phase]) / 2
        for name, move in _moves(base, head, rest, PLAIN_ERRORS).items()
    ):
        return None
    # A phase that may have given much of the time back counts on less evidence.
    much = _share(base, phase, moves[phase]) / 3
    if any(
        move * moves[phase] < 0 and _share(base, name, move) > much
        for name, move in _moves(base, head, rest, PLAIN_ERRORS / 2).items()
    ):
        return None
    for timings in (["wall"], rest):
        before, after = ([_total(run, timings) for run in side] for side in (base, head))
        if abs(math.log(fmean(after) / fmean(before))) > noise.between_runs(before, after):
            return None
    usual_ms = fmean(_total(run, rest) for run in base)
    old, new = (
        [_scaled(run, usual_ms / _total(run, rest)) for run in side] for side in (base, head)
    )
    return old, new, phase


def _on_cpu(runs: Runs) -> bool:
    return all(
        run.summary.run.clock == "host" and run.summary.run.source != "table" for run in runs
    )


def _moves(base: Runs, head: Runs, phases: Sequence[str], errors: float) -> dict[str, float]:
    """For the phases where it is beyond noise, the log of their growth against the others."""
    moves = {}
    for phase in phases:
        others = [name for name in phases if name != phase]
        before, after = (
            [math.log(run.times[phase] / _total(run, others)) for run in side]
            for side in (base, head)
        )
        move = fmean(after) - fmean(before)
        if abs(move) > errors * noise.between_means(before, after):
            moves[phase] = move
    return moves


def _share(base: Runs, phase: str, move: float) -> float:
    """How much of the step a phase's move is."""
    return abs(math.expm1(move)) * mean_ms(base, phase) / mean_ms(base)


def _total(run: Measured, timings: Sequence[str]) -> float:
    return sum(run.times[name] for name in timings)


def _scaled(run: Measured, factor: float) -> Measured:
    return replace(run, times={name: ms * factor for name, ms in run.times.items()})
