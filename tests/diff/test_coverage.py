"""How often the interval holds the true change, in seeded simulations."""

import numpy as np
import pytest

from tests.diff.summaries import diff, repeats, summary
from traceml.analyzer.diff.thresholds import FLOOR_ONE_RUN_PCT, STRETCHES
from traceml.analyzer.diff.timing import change_interval
from traceml.analyzer.diff.window import Measured

TRIALS, STEPS, TRUE_PCT = 1000, 200, 10
# Three standard errors of a share of 95% among so many trials.
CHANCE = 0.021
RUN = summary(STEPS)


def independent(random):
    return 1 + 0.1 * random.standard_normal(STEPS)


def correlated(random):
    return 1 + 0.05 * np.convolve(random.standard_normal(STEPS + 19), 0.7 ** np.arange(20), "valid")


def stalling(random):
    return independent(random) + 3 * (random.random(STEPS) < 0.05)


def scheduled(random):
    return independent(random) * np.linspace(1, 3, STEPS)


def coverage(steps, runs, spreads, floor_pct):
    """`spreads` is how much the runs of each side differ in speed, beyond their steps' noise."""
    random = np.random.default_rng(0)

    def run(ms, spread):
        times = ms * steps(random) * np.exp(spread * random.standard_normal() - spread**2 / 2)
        stretches = tuple({"wall": x} for x in times.reshape(STRETCHES, -1).mean(1).tolist())
        return Measured(RUN, STEPS, {"wall": float(times.mean())}, stretches)

    held = 0
    for _ in range(TRIALS):
        base, head = (
            [run(ms, spread) for _ in range(count)]
            for ms, count, spread in zip((100, 100 + TRUE_PCT), runs, spreads, strict=True)
        )
        low, high = change_interval(base, head, floor_pct)
        held += low <= TRUE_PCT <= high
    return held / TRIALS


@pytest.mark.parametrize("steps", [independent, stalling])
@pytest.mark.parametrize("count", [5, 8])
def test_with_repeats_the_95_percent_interval_is_one_even_without_the_floor(steps, count):
    assert coverage(steps, (count, count), (0.05, 0.05), 0) == pytest.approx(0.95, abs=CHANCE)


@pytest.mark.parametrize(
    ("runs", "spreads"),
    [((2, 2), (0.05, 0.05)), ((2, 8), (0.05, 0.05)), ((3, 3), (0.02, 0.1)), ((4, 8), (0.1, 0.03))],
)
def test_few_or_unequal_repeats_are_covered_too(runs, spreads):
    assert coverage(independent, runs, spreads, 0) > 0.95 - CHANCE


@pytest.mark.parametrize("steps", [independent, correlated, stalling, scheduled])
def test_one_run_a_side_is_covered_while_runs_differ_only_by_their_steps_and_the_floor(steps):
    assert coverage(steps, (1, 1), (0, 0), 0) == pytest.approx(0.95, abs=CHANCE)
    assert coverage(steps, (1, 1), (0.007, 0.007), FLOOR_ONE_RUN_PCT) > 0.95


def test_one_run_against_repeats_is_covered_where_all_differ_alike():
    assert coverage(independent, (5, 1), (0.05, 0.05), 0) > 0.95 - CHANCE


def test_one_run_a_side_cannot_see_how_runs_differ_so_it_claims_no_confidence():
    assert coverage(independent, (1, 1), (0.05, 0.05), FLOOR_ONE_RUN_PCT) < 0.7
    assert "95%" not in diff(summary(), summary(seed=1)).why
    assert "95%" not in diff(repeats(), summary(60, seed=1)).why
    assert "95% interval" in diff(repeats(), repeats(seed=1)).why
