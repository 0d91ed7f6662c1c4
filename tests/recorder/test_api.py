"""The functions that a script calls."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import traceml
from tests.recorder.jobs import COMPUTE, STEP, Descent, Net, Recorded, X, loader, spend, update
from traceml.recorder import process


@pytest.fixture
def job():
    model = Net()
    return model, Descent(model)


def test_own_phases_break_down_other_and_the_innermost_wins(record, job):
    @traceml.phase("plot")
    def plot():
        spend(4)

    with record() as run:
        for x in loader(2):
            with traceml.phase("augment"):
                spend(3)
                plot()
                with traceml.phase("checkpoint"):
                    spend(6)
                update(*job, x)
    assert run.times == [STEP | {"other": 7, "checkpoint": 6}] * 2
    rows = [(row["step"], row["phase"], row["us"]) for row in run.table("phases")]
    assert sorted(rows) == [
        (n, *pair) for n in (0, 1) for pair in [("augment", 3000), ("plot", 4000)]
    ]


def test_an_own_phase_inside_a_model_has_all_of_its_time(record, job):
    class Outer(Net):
        def forward(self, x):
            with traceml.phase("inner"):
                x = job[0](x)
            return super().forward(x)

    model = Outer(1, 0)
    with record() as run:
        for _ in range(5):
            update(model, job[1], X)
    assert run.times == [COMPUTE | {"forward": 1, "other": 10}] * 5


def test_marking_phases_that_are_hooked_as_well_counts_them_once(record, job):
    model, optimizer = job
    with record() as run:
        for x in traceml.trace_input(loader(2)):
            with traceml.phase("forward"):
                loss = model(x).sum()
            with traceml.phase("backward"):
                loss.backward()
            with traceml.phase("optimizer"):
                optimizer.step()
    assert run.times == [STEP] * 2
    assert run.column("batches") == [1, 1]


def test_manual_mode_measures_only_what_is_marked(record, job):
    with record(mode="manual") as run:
        for x in traceml.trace_input(loader(2)):
            with traceml.trace_step():
                with traceml.phase("forward"):
                    loss = job[0](x).sum()
                loss.backward()
                job[1].step()
    assert run.times == [{"input": 2, "forward": 10, "other": 25}] * 2
    assert run.column("backward_us") == run.column("gc_us") == [None, None]
    assert run.ranks[0]["source"] == "manual"


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        (["input"], {"input": 6, "other": 55}),
        (["forward", "optimizer"], {"forward": 10, "optimizer": 5, "other": 46}),
        (["input", "eval"], {"input": 2, "eval": 24, "other": 35}),
    ],
)
def test_selective_mode_measures_only_the_chosen_phases(record, job, phases, expected):
    with record(mode="selective", phases=phases) as run:
        for x in loader(2):
            update(*job, x)
            with torch.no_grad():
                for held_out in loader(2):
                    job[0].eval()(held_out)
            job[0].train()
    assert run.times[1] == expected
    assert run.column("backward_us") == [None, None]


def test_trace_input_times_any_source_and_keeps_its_attributes(record, job):
    def stream():
        for _ in range(2):
            spend(9)
            yield {"x": np.ones((3, 4))}

    with record() as run:
        batches = traceml.trace_input(stream())
        next(batches)
        update(*job, X)
        for _ in batches:
            update(*job, X)
        traced = traceml.trace_input(loader(1))
        assert (len(traced), traced.batch_size) == (1, 2)
        for x in [*traced, *traced]:
            update(*job, x)
    assert [times.get("input") for times in run.times] == [9, 9, 4, None]
    assert run.column("samples")[:2] == [3, 3]


def test_log_gives_numbers_to_the_step_that_made_them(record, job):
    with record() as run:
        for number, x in enumerate(loader(2)):
            traceml.log(before=number)
            update(*job, x)
            traceml.log({"a/b": np.float32(number)}, after=torch.tensor([number]))
    rows = {(row["step"], row["name"], row["value"]) for row in run.table("metrics")}
    assert rows == {(n, name, n) for n in (0, 1) for name in ("before", "after", "a/b")}


@pytest.mark.filterwarnings("error")
def test_nothing_keeps_a_tensor_or_a_model_alive(record):
    model = Net()
    optimizer = Descent(model)
    gc.disable()
    try:
        with record():
            for x in loader(2):
                with traceml.trace_step(model):
                    with torch.no_grad():
                        model(x)
                    loss = model(x).sum()
                    traceml.log(loss=loss)
                    loss.backward()
                    optimizer.step()
            references = [weakref.ref(thing) for thing in (x, loss, model)]
            del x, loss, model
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_mistakes_inside_the_loop_are_pointed_out_once_and_raise_nothing(record, job, capsys):
    with record() as run:
        for _ in range(2):
            with traceml.trace_step(samples="many"), traceml.phase(None):
                update(*job, X)
                traceml.log(image=X, name="7", loss=0.5)
    assert run.times == [COMPUTE] * 2
    assert {row["name"] for row in run.table("metrics")} == {"loss"}
    printed = capsys.readouterr().err
    assert [printed.count(word) for word in ("samples=", "phase()", "'image'", "'name'")] == [1] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "automatic"}, "auto, selective, manual"),
        ({"mode": "selective"}, "needs phases"),
        ({"mode": "selective", "phases": ["dataloader"]}, "Choose from: input"),
        ({"phases": ["input"]}, 'is for mode="selective"'),
        ({"tags": ["a"]}, "must be a dict"),
        ({"run_dir": 3}, "must be a path"),
        ({"run_dir": "s3://bucket/run"}, "is a URL"),
        ({"run_dir": __file__}, "is a file"),
    ],
)
def test_init_refuses_bad_arguments(options, message, tmp_path):
    with pytest.raises(traceml.TraceMLError, match=message):
        traceml.init(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("decorator", [traceml.trace_step, traceml.phase])
def test_a_decorator_without_brackets_does_not_skip_the_function_in_silence(decorator):
    with pytest.raises(traceml.TraceMLError, match="brackets"):
        decorator(lambda x: x)(X)


def test_recording_without_torch_names_the_extra():
    script = "import sys, traceml; sys.modules['torch'] = None; traceml.init()"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[torch]"' in ended.stderr


def test_a_live_view_gets_no_folder_until_the_rank_has_one(job):
    recording = process.start()
    assert recording.run_dir is None
    traceml.init(run_dir="run")
    update(*job, X)
    process.flush()
    assert recording.run_dir.name == "run"


def test_run_dir_may_start_with_a_tilde(monkeypatch, job, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    traceml.init(run_dir="~/run")
    update(*job, X)
    traceml.finish()
    assert Recorded(tmp_path / "home" / "run").column("step") == [0]


def test_a_second_init_adds_tags_and_changes_nothing_else(record, job, capsys, tmp_path):
    with record() as run:
        update(*job, X)
        traceml.init(tags={"stage": 2})
        assert not capsys.readouterr().err
        traceml.init(mode="manual", run_dir="elsewhere")
        update(*job, X)
    assert run.times == [COMPUTE] * 2
    assert run.environment["tag.stage"] == "2"
    assert capsys.readouterr().err.count("traceml:") == 2
    assert not (tmp_path / "elsewhere").exists()


def test_trace_step_starts_recording_by_itself(job, tmp_path):
    with traceml.phase("before"):
        traceml.log(loss=1)
    assert not list(tmp_path.iterdir())
    for _ in range(3):
        with traceml.trace_step(job[0]):
            update(*job, X)
    traceml.finish()
    traceml.finish()
    (folder,) = (tmp_path / "traceml_runs").glob("[!.]*")
    assert all(us > 0 for us in Recorded(folder).column("forward_us"))
    assert Recorded(folder).column("step") == [0, 1, 2]


def test_disabled_records_nothing(monkeypatch, job, tmp_path):
    monkeypatch.setenv("TRACEML_DISABLED", "1")
    traceml.init(run_dir="run")
    for x in traceml.trace_input(loader(2)):
        with traceml.trace_step(job[0]), traceml.phase("augment"):
            update(*job, x)
            traceml.log(loss=1)
    traceml.finish()
    assert not list(tmp_path.iterdir())


def test_recordings_follow_one_another_in_a_process(record, job):
    with record("first") as first:
        update(*job, X)
    update(*job, X)
    with record("second", mode="manual") as second, traceml.trace_step():
        update(*job, X)
    with record("first"):
        for x in loader(2):
            update(*job, x)
    assert first.times == [COMPUTE, STEP, STEP]
    assert (first.column("attempt"), first.column("step")) == ([0, 1, 1], [0, 0, 1])
    assert second.times == [{"other": 35}]


def test_watch_mode_records_no_step_whatever_the_script_asks(monkeypatch, record, job):
    monkeypatch.setenv("_TRACEML_MODE", "watch")
    with record() as run, traceml.trace_step():
        update(*job, X)
    assert run.times == []
    assert run.ranks[0]["source"] == "watch"
