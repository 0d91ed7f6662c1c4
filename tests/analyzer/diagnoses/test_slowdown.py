import dataclasses

import numpy as np
import polars as pl
import pytest

from tests.analyzer.diagnoses.plans import TABLE, during, every, samples, scaled
from tests.build import build_run
from traceml.analyzer.analyze import analyze
from traceml.analyzer.diagnoses import diagnose
from traceml.analyzer.thresholds import Thresholds


@pytest.mark.parametrize(("steps", "onset"), [(40, 20), (300, 111), (5000, 1234)])
def test_a_jump_has_its_onset_and_phase_and_is_counted_once(diagnosed, steps, onset):
    found = diagnosed(steps, noise=0.08, input=during(onset, steps, 81, 1))
    assert found.warnings == [("SLOWDOWN", "step_change")]
    assert (found.verdict.onset_step, found.verdict.phase) == (onset, "input")
    assert found.verdict.speedup == pytest.approx(1 + 0.8 * (1 - onset / steps), rel=0.05)


@pytest.mark.parametrize("seed", range(2))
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


@pytest.mark.parametrize(("since", "slower"), [(80, 1.25), (110, 1.6)])
def test_a_larger_batch_does_not_vouch_for_the_machines_speed(on_cpu, since, slower):
    """The optimizer takes as long at any batch size, so the passes seem to grow by themselves."""
    batch, speed = during(100, 200, 2, 1), during(since, 200, slower, 1)
    plan = scaled(lambda step, rank: batch(step, rank) * speed(step, rank))
    plan["optimizer"] = scaled(speed)["optimizer"]
    assert on_cpu(samples=during(100, 200, 128, 64), **plan).said[0] == "COMPUTE-BOUND"
    plan["backward"] = lambda step, rank: 60 * batch(step, rank) * (1 + (step >= 150))
    assert on_cpu(samples=during(100, 200, 128, 64), **plan).verdict.onset_step == 150


@pytest.mark.parametrize("slower", [1.2, 1.7, 4])
def test_a_rise_of_all_phases_alike_is_listed_and_on_a_cpu_is_a_doubt(on_cpu, on_gpu, slower):
    plan = scaled(during(120, 200, slower, 1))
    plan["other"] = during(20, 40, 16, 1)  # one phase's short move must not hide it
    found = on_cpu(**plan)
    doubt = found.only("SLOWDOWN")
    assert (doubt.onset_step, doubt.severity, doubt.lost_s) == (120, "info", None)
    assert "the machine may be the cause" in doubt.why and found.said[0] == "COMPUTE-BOUND"
    sure = on_gpu(**plan).verdict
    assert sure.onset_step == 120 and sure.lost_s and "machine" not in sure.why


def test_a_cpu_job_whose_model_was_not_measured_gets_no_warning_for_a_rise(on_cpu):
    found = on_cpu(forward=0, backward=0, optimizer=0, other=during(100, 200, 140, 100))
    assert not found.warnings and found.only("SLOWDOWN").onset_step == 100


def test_a_long_run_on_a_cpu_leaves_no_doubt(on_cpu):
    assert on_cpu(2000, **scaled(during(900, 2000, 1.7, 1))).warnings == [
        ("SLOWDOWN", "step_change")
    ]


@pytest.mark.parametrize(("slower", "sure"), [(1.3, False), (1.7, True)])
def test_both_passes_may_outgrow_the_optimizer_a_little_on_a_cpu(on_cpu, slower, sure):
    found = on_cpu(**scaled(during(100, 200, slower, 1)) | {"optimizer": 8})
    finding = found.only("SLOWDOWN")
    assert finding.onset_step == 100
    assert (finding == found.verdict) == bool(finding.lost_s) == bool(found.warnings) == sure


def test_phases_that_jump_unevenly_are_one_finding_at_the_full_cost(diagnosed):
    found = diagnosed(forward=during(100, 200, 75, 30), backward=during(100, 200, 120, 60))
    assert found.warnings == [("SLOWDOWN", "step_change")]
    assert found.verdict.lost_s == pytest.approx(10.5, rel=0.05)


@pytest.mark.parametrize("noise", [0.01, 0.1])
@pytest.mark.parametrize("onset", [600, 1800])
def test_a_drift_that_starts_late_has_that_onset(diagnosed, noise, onset):
    found = diagnosed(3000, noise=noise, forward=lambda s, r: 30 + np.maximum(s - onset, 0) / 15)
    drift = found.only("SLOWDOWN")
    assert (drift.cause, drift.onset_step) == ("gradual", pytest.approx(onset, abs=60))
    assert drift.lost_s == pytest.approx((3000 - onset) ** 2 / 30e3, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_noise_alone_makes_no_slowdown(on_gpu, seed):
    assert [f.status for f in on_gpu(400, noise=0.2, seed=seed).findings] == ["COMPUTE-BOUND"]


def test_a_jump_that_overshoots_costs_what_the_steps_then_took(diagnosed):
    found = diagnosed(info=TABLE, backward=lambda s, r: 60 + (s >= 100) * (100 + 50 * (s < 110)))
    assert found.verdict.onset_step == 100
    assert sum(f.lost_s or 0 for f in found.findings) == pytest.approx(10.5, rel=0.05)


def test_alternating_steps_hide_no_jump_and_make_none(diagnosed):
    assert diagnosed(61, info=TABLE, backward=every(2, 200, 40)).said[0] == "COMPUTE-BOUND"
    found = diagnosed(info=TABLE, backward=lambda step, r: 40 + 30 * (step % 2) + 60 * (step > 90))
    assert found.said == ("SLOWDOWN", "step_change") and abs(found.verdict.onset_step - 91) <= 1


def test_a_wiggle_in_a_steep_drift_is_no_jump(diagnosed):
    found = diagnosed(300, forward=lambda step, rank: 30 + step + 22 * (step > 40))
    assert [f.cause for f in found.findings] == ["gradual"]


def test_the_short_calm_between_two_episodes_is_no_fast_spell(on_gpu):
    found = on_gpu(400, backward=lambda s, r: 60 + 80 * ((abs(s - 200) < 30) | (abs(s - 280) < 30)))
    changes = {(f.cause, f.onset_step) for f in found.findings if f.status == "SLOWDOWN"}
    assert changes == {("episode", 171), ("episode", 251)}


def test_the_end_of_a_fast_spell_is_no_slowdown(diagnosed):
    assert diagnosed(info=TABLE, **scaled(during(90, 110, 0.6, 1))).said[0] == "COMPUTE-BOUND"
    assert not diagnosed(noise=0.1, backward=during(14, 44, 25, 60)).warnings


@pytest.mark.parametrize("seed", range(2))
def test_a_machine_whose_speed_changes_gives_no_warning(on_cpu, seed):
    speed = np.random.default_rng(seed).uniform(1, 2, size=5)
    found = on_cpu(noise=0.1, seed=seed, **scaled(lambda step, rank: speed[step // 40]))
    assert found.said == ("COMPUTE-BOUND", "backward")


def restless(phase, ms):
    """A job on a CPU whose speed keeps changing by a third, with `ms` added to one phase."""
    speed = np.random.default_rng(1).uniform(1, 1.35, size=16)
    plan = scaled(lambda step, rank: speed[step // 13])
    usual = plan.get(phase, lambda step, rank: 1)
    return plan | {phase: lambda step, rank: usual(step, rank) + ms(step, rank), "noise": 0.04}


@pytest.mark.parametrize("phase", ["backward", "other"])
def test_one_phase_that_slows_is_told_from_a_restless_machine(on_cpu, phase):
    jump = on_cpu(**restless(phase, during(90, 200, 28))).verdict
    assert (jump.cause, jump.phase, jump.onset_step) == ("step_change", phase, 90)
    assert jump.speedup == pytest.approx(1.13, rel=0.03)
    drift = on_cpu(**restless(phase, lambda step, rank: step / 6)).verdict
    assert (drift.cause, drift.phase) == ("gradual", phase)
    assert on_cpu(**restless(phase, during(90, 200, 8))).said == ("COMPUTE-BOUND", "backward")


def test_a_machine_that_speeds_up_hides_neither_a_drift_nor_its_cost(on_cpu):
    plan = scaled(during(0, 30, 1.35, 1))
    usual = plan["forward"]
    verdict = on_cpu(**plan | {"forward": lambda s, r: usual(s, r) + s / 4}).verdict
    assert (verdict.cause, verdict.lost_s) == ("gradual", pytest.approx(5, rel=0.2))


def test_a_ramp_between_two_levels_is_one_drift(diagnosed):
    ramp = scaled(lambda step, rank: 1 + 0.3 * np.clip((step - 800) / 200, 0, 1))
    found = diagnosed(2000, info=TABLE, **ramp)
    assert [f.cause for f in found.findings] == ["gradual"]
    assert found.verdict.speedup == pytest.approx(1.16, rel=0.02)


@pytest.mark.parametrize(
    ("backward", "changes"),
    [
        (lambda s, r: 60 + 50 * (s >= 800) + 70 * (s >= 850), [800, 850]),
        (lambda s, r: 60 + 100 * (s >= 800) * (s % 2 == 0), [800]),
        (lambda s, r: (60 + 100 * (s % 4 == 0)) * (1 + 0.5 * (s >= 702)), [702]),
        (lambda s, r: 60 + 90 * ((abs(s - 400) <= 100) | (abs(s - 1200) <= 100)), [300, 1100]),
    ],
    ids=["close jumps", "every other step", "in a rhythm", "two episodes"],
)
def test_each_change_has_its_onset(diagnosed, backward, changes):
    found = diagnosed(2000, info=TABLE, backward=backward)
    onsets = sorted(f.onset_step for f in found.findings if f.status == "SLOWDOWN")
    assert onsets == pytest.approx(changes, abs=1)


def test_what_a_higher_level_drifts_is_measured_against_that_level(diagnosed):
    plan = scaled(lambda step, rank: np.where(step < 200, 1, 3 + (step - 200) / 1200))
    assert [f.cause for f in diagnosed(400, info=TABLE, **plan).findings] == ["step_change"]


def test_a_slow_loader_that_runs_out_of_prefetched_batches_is_no_slowdown(diagnosed):
    plan = {"input": lambda step, rank: 1 + 500 * (step % 4 == 0) * (step > 13)}
    found = diagnosed(90, environment={"loader.num_workers": 4}, **plan)
    assert [f.cause for f in found.findings] == ["recurring_stalls"]


def test_tokens_that_vary_from_step_to_step_hide_no_jump(diagnosed):
    tokens = np.random.default_rng(0).integers(500, 1500, size=(200, 1))
    plan = scaled(lambda step, rank: tokens / 1000 * (1 + 0.3 * (step >= 120)))
    verdict = diagnosed(info=TABLE, tokens=tokens, **plan).verdict
    assert (verdict.cause, verdict.onset_step) == ("step_change", 120)


def test_throttling_is_given_as_evidence(on_gpu):
    system = samples(gpu_sm_mhz=900, gpu_throttle=lambda index, rank: "thermal" * (index >= 10))
    found = on_gpu(tables=system, **scaled(during(100, 200, 1.4, 1)))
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
