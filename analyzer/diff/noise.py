"""How far the ratio of two mean step times can be trusted.

Widths are half those of a 95% interval, and are for the logarithm of head over base, so that
swapping the sides mirrors the interval.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, stdev, variance

from traceml.analyzer.diff.result import Interval

# Neighbouring steps alternate and share their luck. Tenths of a run are close to independent.
_BATCHES = 10
# Batches must differ by this much more than their own steps explain before the run is said to
# wander, since ten batches give only a rough variance.
_WANDER_MARGIN = 1.5
# Larger swings are brief spells or the job's own doing, and the sampling error already has them.
_MOST_WANDER = 0.04
# Welch's interval alone errs one time in twenty, and only for runs that are normal and independent.
_RUNS_MARGIN = 1.15
# Powers of 1/df in the 97.5% point of Student's t. The last is fitted to be exact at df = 1.
_T_SERIES = (1.960, 2.372, 2.823, 2.556, 1.590, 1.405)


def student_t(df: float) -> float:
    """The two-sided 95% critical value, to within 0.5%."""
    return sum(term / df**power for power, term in enumerate(_T_SERIES))


def between_runs(base: Sequence[float], head: Sequence[float]) -> float:
    """From at least two runs a side."""
    relative = ([value / fmean(side) for value in side] for side in (base, head))
    return _RUNS_MARGIN * between_means(*relative)


def between_means(base: Sequence[float], head: Sequence[float]) -> float:
    """Welch's interval for a difference of means, in the units of the values."""
    parts = [(variance(side) / len(side), len(side) - 1) for side in (base, head)]
    total = sum(part for part, _ in parts)
    if total == 0:
        return 0.0
    df = 1 / sum((part / total) ** 2 / freedom for part, freedom in parts)
    return student_t(df) * math.sqrt(total)


def one_more_run(repeats: Sequence[float]) -> float:
    """How far from the mean of `repeats` another run of the same code may fall."""
    count = len(repeats)
    # With two repeats t would be 12.7, and a second run would make any change uncallable.
    return student_t(max(count - 1, 2)) * stdev(repeats) / fmean(repeats) * math.sqrt(1 + 1 / count)


def within_runs(base: Sequence[float], head: Sequence[float]) -> float:
    """From the times of matching slices of two runs.

    Slices are paired, so a schedule that both runs follow cancels. What remains has two parts: the
    sampling error of batch means, and wander. A machine that is slower for one stretch of a run
    can be as much slower for a whole run, so more steps do not shrink wander.
    """
    base_mean, head_mean = fmean(base), fmean(head)
    if len(base) < 2 or min(base_mean, head_mean) <= 0:
        return 0.0
    residuals = [h / head_mean - b / base_mean for b, h in zip(base, head, strict=True)]
    count = min(_BATCHES, len(residuals))
    edges = [len(residuals) * index // count for index in range(count + 1)]
    batches = [residuals[start:end] for start, end in pairwise(edges)]
    spread = variance([fmean(batch) for batch in batches])
    explained = [variance(batch) / len(batch) for batch in batches if len(batch) > 1]
    wander = max(0.0, spread - _WANDER_MARGIN * fmean(explained)) if explained else 0.0
    return math.hypot(
        student_t(count - 1) * math.sqrt(spread / count), min(2 * math.sqrt(wander), _MOST_WANDER)
    )


def interval(ratio: float, half_width: float) -> Interval:
    """The percent change at each end."""
    reach = math.exp(half_width)
    return 100 * (ratio / reach - 1), 100 * (ratio * reach - 1)
