import dataclasses

import numpy as np
import polars as pl
import pytest

from tests.build import build_run
from tests.diagnoses.plans import TABLE, during, every, samples, scaled
from traceml.analyzer.analysis import analyze
from traceml.analyzer.diagnoses import Thresholds, diagnose


@pytest.mark.parametrize(("steps", "onset"), [(40, 20), (300, 111), (5000, 1234)])
def test_a_jump_has_its_onset_and_phase_and_is_counted_once(diagnosed, steps, onset):
    found = diagnosed(steps, noise=0.08, input=during(onset, steps, 81, 1))
    assert found.warnings == [("SLOWDOWN", "step_change")]
    assert (found.verdict.onset_step, found.verdict.phase) == (onset, "input")
    assert found.verdict.speedup == pytest.approx(1 + 0.8 * (1 - onset / steps), rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_drift_is_one_finding_with_no_jump(diagnosed, seed):
    found = diagnosed(noise=0.1, seed=seed, forward=lambda step, rank: 30 + step / 2)
    assert found.warnings == [("SLOWDOWN", "gradual")] and found.verdict.phase == "forward"
    assert found.verdict.speedup == pytest.approx(1.5, rel=0.08)


def test_an_episode_recovers(diagnosed):
    found = diagnosed(noise=0.05, backward=during(80, 120, 180, 60))
    assert found.warnings == [("SLOWDOWN", "episode")] and found.verdict.onset_step == 80
    assert found.verdict.lost_s == pytest.approx(4.8, rel=0.08)


def test_a_jump_on_top_of_a_drift_gives_both(diagnosed):
    found = diagnosed(400, info=TABLE, forward=lambda step, r: 30 + step / 10 + 70 * (step >= 250))
    assert [(f.cause, f.onset_step) for f in found.findings] == [
        ("step_change", 250),
        ("gradual", None),
    ]


@pytest.mark.parametrize(("factor", "slower"), [(1.08, False), (1.14, True), (0.5, False)])
def test_only_a_rise_of_a_tenth_counts(diagnosed, factor, slower):
    for shape in (during(100, 400, factor, 1), lambda step, rank: 1 + (factor - 1) * step / 399):
        found = diagnosed(400, info=TABLE, **scaled(shape))
        assert found.said[0] == ("SLOWDOWN" if slower else "COMPUTE-BOUND")


@pytest.mark.parametrize("unit", ["samples", "tokens"])
def test_more_work_in_a_step_is_no_slowdown(diagnosed, unit):
    work = {unit: during(100, 200, 128, 64)}
    assert not diagnosed(**scaled(during(100, 200, 2, 1)), **work).warnings
    found = diagnosed(info=TABLE, **scaled(during(100, 200, 3, 1)), **work)
    assert found.verdict.lost_s == pytest.approx(9.6, rel=0.05)


def test_alternating_steps_hide_no_jump_and_make_none(diagnosed):
    assert not diagnosed(info=TABLE, backward=every(2, 100, 40)).warnings
    found = diagnosed(info=TABLE, backward=lambda step, r: 40 + 30 * (step % 2) + 60 * (step > 90))
    assert found.said == ("SLOWDOWN", "step_change") and abs(found.verdict.onset_step - 91) <= 1


def test_the_end_of_a_fast_spell_is_no_slowdown(diagnosed):
    assert diagnosed(info=TABLE, **scaled(during(90, 110, 0.6, 1))).said[0] == "COMPUTE-BOUND"
    assert not diagnosed(noise=0.1, backward=during(14, 44, 25, 60)).warnings


@pytest.mark.parametrize("seed", range(4))
def test_a_machine_whose_speed_wanders_is_healthy(diagnosed, seed):
    speed = np.random.default_rng(seed).uniform(1, 1.4, size=5)
    found = diagnosed(noise=0.1, seed=seed, **scaled(lambda step, rank: speed[step // 40]))
    assert found.said == ("COMPUTE-BOUND", "backward")


def test_throttling_is_given_as_evidence(diagnosed):
    system = samples(gpu_sm_mhz=900, gpu_throttle=lambda index, rank: "thermal" * (index >= 10))
    found = diagnosed(clock="device", tables=system, **scaled(during(100, 200, 1.4, 1)))
    assert "throttled (thermal)" in found.verdict.why and "cooling" in found.verdict.next


def test_a_binned_series_gives_the_same_cost(tmp_path):
    build_run(tmp_path, 2001, 4, forward=lambda step, rank: 30 + step / 25 + 50 * (rank == 2))
    whole = analyze(tmp_path).aggregates
    bins = whole.series.group_by((pl.col("step") - 1) // 10, maintain_order=True).agg(
        pl.first("attempt"), pl.sum("steps"), pl.exclude("attempt", "steps", "step").mean()
    )
    bins = bins.with_columns(pl.col("step") * 10 + 1)
    some = whole.cells.filter(pl.col("step") % 7 == 0)
    binned = dataclasses.replace(whole, series=bins, width=10, cells=some)
    exact, coarse = (diagnose(data, Thresholds()).findings for data in (whole, binned))
    assert [f.cause for f in coarse] == [f.cause for f in exact] == ["persistent", "gradual"]
    assert [f.lost_s for f in coarse] == pytest.approx([f.lost_s for f in exact], rel=0.06)
