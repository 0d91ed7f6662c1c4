"""Built traces, whose answers are known."""

import gzip
import json
import tracemalloc

import pytest
from polars.testing import assert_frame_equal

from tests.importers.sources import (
    AUTOGRAD,
    FETCH,
    NCCL,
    NODE,
    OTHER_THREAD,
    UPLOAD,
    Imported,
    Profile,
    refusal,
    simple_profile,
    write,
)
from traceml.analyzer.importers import files, is_one_job
from traceml.analyzer.importers.profiler import trace_json
from traceml.analyzer.importers.profiler.events import load_trace


@pytest.fixture
def read(tmp_path):
    return lambda profile: Imported(tmp_path, profile.save(tmp_path / "trace.json"))


def phases(imported, index=0):
    names = ("input", "h2d", "forward", "backward", "sync", "optimizer", "eval", "other")
    return {name: ms for name in names if (ms := imported.ms(name)[index])}


def test_a_gpu_that_waits_for_the_host_is_charged_to_the_hosts_phase(read):
    imported = read(simple_profile())
    assert imported.steps["step"].to_list() == [5, 6, 7]
    assert phases(imported) == {"input": 3, "forward": 2, "backward": 4, "optimizer": 1}
    assert (imported.ms("gpu_busy"), imported.ms("gpu_idle")) == ([1] * 3, [9] * 3)
    flags = imported.steps.select("clock", "caught_up_forward", "caught_up_backward", "warmup")
    assert flags.unique().rows() == [("device", True, True, False)]


def test_loading_that_overlaps_gpu_work_costs_nothing(read):
    profile = Profile()
    for step in range(3):
        profile.step(step + 1, 30 * step, 30 * step + 30)
        profile.span(FETCH, 0, 20)
        profile.train(20)
        profile.kernel(20, 20, 30)
        # Backward's kernels have gaps between them, and run on for 15 ms of the next fetch.
        profile.kernel(22, 30, 37, tid=AUTOGRAD)
        profile.kernel(23, 38, 45, tid=AUTOGRAD)
    imported = read(profile)
    assert imported.ms("host_input") == [20, 20, 20]
    assert imported.ms("input") == [20, 5, 5]
    assert imported.ms("wall") == [45, 30, 30]
    assert phases(imported, 1) == {"input": 5, "forward": 10, "backward": 15}
    assert not imported.steps["caught_up_backward"].any()


def test_only_communication_that_no_compute_hides_is_sync(read):
    profile = Profile()
    profile.step(1, 0, 30)
    profile.train(0)
    profile.kernel(2, 2, 12, tid=AUTOGRAD)
    profile.kernel(2.5, 4, 10, "on another stream", tid=AUTOGRAD)
    profile.kernel(3, 8, 28, NCCL, tid=AUTOGRAD)
    profile.kernel(6, 28, 30, "sgd")
    imported = read(profile)
    assert phases(imported) == {"forward": 2, "backward": 10, "sync": 16, "optimizer": 2}
    assert (imported.ms("gpu_busy"), imported.ms("gpu_exposed_comm")) == ([28], [16])
    costliest = imported.table("kernels").select("name", "kind", "calls", "us").rows()
    assert costliest[:2] == [(NCCL, "communication", 1, 20_000), ("gemm", "compute", 1, 10_000)]


def test_transfers_that_the_host_works_through_hold_nothing_up(read):
    profile = Profile()
    profile.step(1, 0, 17)
    profile.span(FETCH, 0, 10)
    profile.train(10)
    profile.kernel(1, 1, 9, UPLOAD, tid=OTHER_THREAD, call="cudaMemcpyAsync")
    profile.kernel(12, 12, 15, NCCL, tid=AUTOGRAD)
    imported = read(profile)
    assert phases(imported) == {"input": 10, "forward": 2, "backward": 4, "optimizer": 1}
    assert imported.ms("gpu_exposed_comm") == [3]


def test_a_copy_that_the_model_waits_for_is_h2d(read):
    profile = Profile()
    profile.step(1, 0, 20)
    profile.op("aten::to", 0, 1)
    profile.kernel(0.5, 1, 12, UPLOAD, call="cudaMemcpyAsync")
    profile.train(1)
    profile.kernel(1, 12, 20)
    assert phases(read(profile)) == {"h2d": 12, "forward": 8}


def test_the_backlog_from_before_the_profile_is_not_in_its_first_step(read):
    profile = Profile()
    for step in range(2):
        profile.step(step + 9, 10 * step, 10 * step + 10)
        profile.train(0)
        profile.kernel(0, 50, 60)
    assert read(profile).ms("wall") == [10, 10]


def test_validation_and_code_between_steps_are_not_forward(read):
    profile = Profile()
    profile.step(1, 0, 40)
    profile.span(FETCH, 0, 1, tid=OTHER_THREAD)
    profile.span(FETCH, 1, 2)
    profile.op("aten::conv2d", 2, 5, gradients=False)  # a frozen encoder
    profile.train(5)
    profile.op("aten::mean", 12, 13)
    for start in (20, 25):
        profile.span(FETCH, start, start + 2)
        profile.op("aten::linear", start + 2, start + 5, gradients=False)
    imported = read(profile)
    expected = {"input": 1, "forward": 5, "backward": 4, "optimizer": 1, "eval": 10, "other": 19}
    assert phases(imported) == expected
    assert imported.steps.select("clock", "batches").row(0) == ("host", 1)
    assert "ProfilerActivity.CUDA" in imported.notes


def test_without_marks_steps_follow_the_optimizers(read):
    profile = Profile()
    for step in range(4):
        profile.origin = 20 * step
        profile.op("aten::linear", 0, 2)  # gradients accumulate over two passes
        profile.op(NODE, 2, 6, AUTOGRAD)
        profile.train(6)
        profile.span("Optimizer.step#ZeroRedundancyOptimizer.step", 13, 20)
        profile.span("Optimizer.step#Adam.step", 14, 16)
    imported = read(profile)
    assert imported.ms("wall") == [20] * 4
    assert phases(imported, 3) == {"forward": 4, "backward": 8, "optimizer": 8}
    assert imported.steps["warmup"].to_list() == [True, None, None, None]
    assert imported.ms("input") == [None] * 4


def test_a_closure_inside_the_optimizer_is_forward_and_backward(read):
    profile = Profile()
    profile.span("Optimizer.step#LBFGS.step", 0, 20)
    for start in (1, 11):
        profile.op("aten::linear", start, start + 2)
        profile.op(NODE, start + 2, start + 6)
    profile.op("aten::mm", 18, 19, gradients=False)  # the update's own, as in Muon
    assert phases(read(profile)) == {"forward": 4, "backward": 8, "optimizer": 8}


def test_the_step_that_the_last_mark_opens_is_left_out_however_long(read):
    profile = simple_profile()
    profile.step(8, 80, 500)
    profile.span(FETCH, 0, 400)
    profile.span("ProfilerStep#7", -9, -1, "gpu_user_annotation", pid=0)
    imported = read(profile)
    assert imported.ms("wall") == [10] * 3
    assert "ProfilerStep#8 is left out" in imported.notes


def test_memory_is_the_allocators_as_each_step_ends(read):
    profile = simple_profile()
    for at, change, total in ((61, 900, 1000), (62, -800, 200), (75, 100, 300)):
        gpu = {"Device_Type": 1, "Device_Id": 0, "Total_Reserved": 2048}
        profile.memory(at, Bytes=change, Total_Allocated=total, **gpu)
    profile.memory(76, Bytes=64, Total_Allocated=5000, Device_Type=0, Device_Id=-1)
    imported = read(profile)
    assert imported.steps.select("^gpu_.*_bytes$").rows() == [
        (None, None, None),
        (200, 2048, 1000),
        (300, 2048, 1000),
    ]
    assert imported.table("metrics")["value"].to_list() == [0, 0, 64, 0, 100, 100]


def test_a_folder_holds_ranks_and_their_cycles(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    for rank, first in ((0, 2), (0, 12), (3, 2)):
        job = {"backend": "nccl", "rank": rank, "world_size": 4}
        simple_profile(first, distributedInfo=job).save(folder / f"host_{rank}.{first}.json")
    write(folder / "config.json", '{"lr": 0.1}')
    assert is_one_job(folder)
    imported = Imported(tmp_path, folder)
    assert [(i.rank, i.world_size, i.step_rows) for i in imported.ranks] == [(0, 4, 6), (3, 4, 3)]
    assert imported.ms("wall") == [10] * 9
    write(folder / "host_1.2.pt.trace.json", "")
    assert "host_1.2.pt.trace.json is empty" in refusal(tmp_path, folder)


def test_traces_that_do_not_say_their_rank_need_it_in_their_names(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    paths = [simple_profile().save(folder / name) for name in ("before.json", "after.json")]
    assert not is_one_job(folder)
    assert "both have step 5 of rank 0" in refusal(tmp_path, folder)
    for rank, path in enumerate(paths):
        path.rename(folder / f"rank{rank}.json")
    assert is_one_job(folder)
    assert [info.rank for info in Imported(tmp_path, folder).ranks] == [0, 1]


def awkward(profile):
    """Text that looks like the gap between events, inside them and after them."""
    for event in profile.events:
        event["args"] |= {"note": '},{"ph": "X"},{', "list": [{"a": 1}, {"b": 2}]}
    return profile.text()[:-1] + f', "after": {json.dumps([{"id": n} for n in range(200)])}}}'


SPELLINGS = {
    "indented": lambda profile: profile.text(indent=2),
    "awkward": awkward,
    "a bare list": lambda profile: json.dumps(profile.events),
    "reversed": lambda profile: json.dumps({"traceEvents": profile.events[::-1]}),
    "gzip": lambda profile: gzip.compress(profile.text().encode()),
    "byte-order mark": lambda profile: profile.text().encode("utf-8-sig"),
    "C's numbers": lambda profile: profile.text().replace('"args": {"c', '"args": {"x": inf, "c'),
    "raw bytes in names": lambda profile: profile.text().encode().replace(b"gemm", b"ge\xff\tmm"),
    "2021": lambda profile: (
        profile.text()
        .replace("user_annotation", "Operator")
        .replace("cpu_op", "Operator")
        .replace("cuda_runtime", "Runtime")
        .replace('"kernel"', '"Kernel"')
        .replace("autograd::engine::evaluate_function: ", "")
        .replace('"tid": 1,', '"tid": "1",', 5)
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_neither_the_spelling_nor_the_size_of_a_read_changes_the_result(
    spelling, tmp_path, read, monkeypatch
):
    expected = read(simple_profile(steps=10)).steps
    monkeypatch.setattr(trace_json, "CHUNK_BYTES", 300)
    path = write(tmp_path / "other.json", SPELLINGS[spelling](simple_profile(steps=10)))
    assert_frame_equal(Imported(tmp_path, path).steps, expected)


def test_a_trace_is_not_held_in_memory(tmp_path):
    profile = simple_profile(steps=1000)
    for event in profile.events:
        event["args"]["Call stack"] = "train.py(1): main;" * 250
    path = profile.save(tmp_path / "trace.json")
    tracemalloc.start()
    try:
        trace = load_trace(path, lambda _: None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(trace.spans) == len(profile.events)
    assert peak < path.stat().st_size / 3


WHOLE = simple_profile().text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:-2], "truncated"),
        (WHOLE[:15], "truncated"),
        (gzip.compress(WHOLE.encode())[:-20], "truncated"),
        (gzip.compress(WHOLE.encode())[:-8] + bytes(8), "CRC check failed"),
        ('{"name": "package", "version": 3}', "not a torch.profiler trace"),
        ('{"traceEvents": 3}', "not a torch.profiler trace"),
        ("[1, 2, 3]", "not a torch.profiler trace"),
        ("<html>404</html>", "not a torch.profiler trace"),
        ('{"traceEvents": []}', "has no steps"),
        (WHOLE.replace("ProfilerStep", "x").replace("Optimizer", "x"), r"call prof.step()"),
        (WHOLE.replace("ProfilerStep#7", "ProfilerStep#5"), "does not follow"),
        (WHOLE.replace('#7", "pid": 100', '#7", "pid": 101'), "several processes"),
        (WHOLE.replace("{", '{"distributedInfo": {"rank": 9, "world_size": 2}, ', 1), "9 of 2"),
        ('{"traceEvents": [{"x": ' + "[" * 10**6 + "]" * 10**6 + "}]}", "nested too deeply"),
        ('{"a":' * 10**6, "nested too deeply"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "gzip",
)
def test_what_is_not_a_whole_trace_is_refused(content, message, tmp_path):
    assert message in refusal(tmp_path, write(tmp_path / "trace.json", content))


def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (huge := tmp_path / "huge.json").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    assert "holds more than 64.0 GiB" in refusal(tmp_path, huge)
    huge.unlink()

    spaces = gzip.compress(b" " * 2**24)
    bomb = write(tmp_path / "bomb.json.gz", gzip.compress(b'{"traceEvents": [') + spaces * 1000)
    assert "unpacks to over 250 times its size" in refusal(tmp_path, bomb)

    monkeypatch.setattr(trace_json, "MAX_PIECE_BYTES", 2**21)
    assert "no valid event in 2.0 MiB" in refusal(tmp_path, bomb)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**19)
    small = write(tmp_path / "small.json.gz", gzip.compress(b'{"traceEvents": [') + spaces)
    assert "unpacks to more than 512 KiB" in refusal(tmp_path, small)
