import threading

import pytest

from tests.analyzer.diagnoses.plans import TABLE, during, every, stacks
from tests.build import step_rows
from tests.samplers.test_stacks import calls_through
from traceml.recorder.samplers.stacks import sample

CAUSES = {
    "checkpoint": "checkpoint",
    "eval": "evaluation",
    "gc": "garbage_collection",
    "other": "user_code",
    "compile": "recompilation",
}


@pytest.mark.parametrize("phase", CAUSES)
def test_work_between_steps_is_named_with_its_period(diagnosed, phase):
    first = 0 if phase == "compile" else 19
    found = diagnosed(**{phase: every(20, 1000, offset=first)}, tables=stacks(phase, "a.py:8 in f"))
    assert found.warnings == [("WAIT-HEAVY", CAUSES[phase])]
    assert (found.verdict.period_steps, found.verdict.location) == (20, "a.py:8 in f")
    assert found.verdict.speedup == pytest.approx(1.5, rel=0.05)
    assert not diagnosed(**{phase: every(20, 180, offset=first)}).warnings


def test_the_first_compile_is_warm_up(diagnosed):
    found = diagnosed(compile=during(0, 1, 60_000))
    assert not found.warnings and found.ledger["warmup"] > 55


def test_a_spell_of_recompiles_is_named_and_is_no_slowdown(diagnosed):
    found = diagnosed(compile=lambda step, rank: 900 * ((step == 0) | (abs(step - 100) < 6)))
    assert found.warnings == [("WAIT-HEAVY", "recompilation")]


def test_the_compilers_garbage_is_part_of_recompiling(diagnosed):
    found = diagnosed(compile=every(20, 1000), gc=every(20, 500))
    assert found.warnings == [("WAIT-HEAVY", "recompilation")]
    assert found.verdict.speedup == pytest.approx(1.68, rel=0.03)


@pytest.mark.parametrize("phase", ["checkpoint", "eval"])
def test_what_only_rank_0_does_costs_every_rank_and_is_no_straggler(diagnosed, phase):
    found = diagnosed(200, 8, **{phase: lambda step, rank: 1000 * (step % 20 == 19) * (rank == 0)})
    assert found.warnings == [("WAIT-HEAVY", CAUSES[phase])]
    assert found.verdict.ranks == (0,)
    assert found.verdict.speedup == pytest.approx(1.5, rel=0.05)


def test_the_users_own_phase_is_named(diagnosed, clock):
    rows = [{"step": s, "clock": clock, "phase": "augment", "us": 38_000} for s in range(200)]
    assert '"augment"' in diagnosed(other=40, tables={"phases": rows}).verdict.why


def test_a_forward_that_the_compiler_hides_is_not_the_users_code(diagnosed):
    assert not diagnosed(forward=0, other=35).warnings


@pytest.mark.parametrize("measured", [(), ("input_us", "other_us")])
def test_unmeasured_compute_is_never_called_waiting(diagnosed, measured):
    rows = step_rows(forward=0, backward=0, optimizer=0, other=100)
    rows = rows.select(
        "attempt", "rank", "step", "start_us", "clock", "status", "wall_us", *measured
    )
    assert diagnosed(rows=rows, info=TABLE).said == ("INSUFFICIENT DATA", "phases")


def test_several_faults_are_ranked_by_cost_and_the_ledger_has_each_once(diagnosed):
    found = diagnosed(201, input=30, checkpoint=every(20, 1500, offset=19), other=45)
    assert [finding.cause for finding in found.findings] == [
        "checkpoint",
        "user_code",
        "slow_fetch",
    ]
    expected = {"checkpoint": 15, "user_code": 9, "slow_fetch": 6, "useful": 19.6, "startup": 2}
    assert found.ledger == pytest.approx(expected | {"warmup": 0.173}, rel=0.05)


@pytest.mark.parametrize(
    ("phase", "library", "line"),
    [
        ("eval", "nn/modules/module.py", "train.py"),
        ("checkpoint", "serialization.py", "train.py"),
        ("forward", "nn/modules/module.py", "model.py"),
    ],
)
def test_validation_and_saving_are_located_where_they_are_called(phase, library, line):
    files = ("train.py", f"/venv/site-packages/torch/{library}", "model.py")
    outer, *inner = map(calls_through, files)
    location, _ = outer(*inner, sample, threading.get_ident(), phase)
    assert location == f"{line}:2 in call"


@pytest.mark.parametrize("phase", ["other", "gc", "input"])
def test_what_one_rank_does_only_twice_still_names_it(diagnosed, phase):
    found = diagnosed(200, 8, **{phase: lambda s, rank: 1 + 5000 * (s % 90 == 70) * (rank == 3)})
    assert [finding.ranks for finding in found.findings] == [(3,)]
    assert found.verdict.speedup == pytest.approx(1.5, rel=0.05)


def test_logging_in_the_steps_that_save_is_a_finding_of_its_own(diagnosed):
    def on_rank_0(step, rank):
        return 1000 * (step % 20 == 19) * (rank == 0)

    found = diagnosed(200, 8, checkpoint=on_rank_0, other=on_rank_0)
    assert set(found.warnings) == {("WAIT-HEAVY", "checkpoint"), ("HOST STRAGGLER", "persistent")}
