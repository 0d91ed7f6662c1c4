"""The checks that need a real GPU: `pytest -m gpu`. They want the device to themselves."""

import statistics
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import traceml

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DEVICE = "cuda"
STEPS = 60
WIDTH = 4096
ROWS = 2048
TOLERANCE = 0.05


@pytest.fixture
def finish(tmp_path):
    def run():
        traceml.finish()
        return traceml.load(tmp_path / "run")

    traceml.init(run_dir=tmp_path / "run")
    yield run
    traceml.finish()


def network(width=WIDTH, depth=12):
    layers = (layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU()))
    model = nn.Sequential(*layers).to(DEVICE)
    return model, torch.optim.Adam(model.parameters(), lr=1e-6)


def loader(rows=ROWS, width=WIDTH, load_s=0.0, steps=STEPS):
    def load(batch):
        time.sleep(load_s)
        return batch

    batch = torch.randn(rows, width).pin_memory()
    return DataLoader([batch] * steps, batch_size=None, collate_fn=load)


def train(model, optimizer, batches, after=lambda loss: None):
    for batch in batches:
        loss = model(batch.to(DEVICE, non_blocking=True)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after(loss)


def synchronized_ms(model, optimizer):
    """The median of each phase, timed on the host with a synchronize on both sides."""
    times = {"h2d": [], "forward": [], "backward": [], "optimizer": []}

    def timed(phase, function, *args, **kwargs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = function(*args, **kwargs)
        torch.cuda.synchronize()
        times[phase].append((time.perf_counter() - start) * 1000)
        return result

    for batch in loader(steps=20):
        batch = timed("h2d", batch.to, DEVICE, non_blocking=True)
        timed("backward", timed("forward", model, batch).sum().backward)
        timed("optimizer", optimizer.step)
        optimizer.zero_grad()
    return {phase: statistics.median(ms) for phase, ms in times.items()}


def median_ms(run, column):
    query = f"select median({column}_ms) from steps where clock = 'device' and step >= 10"
    return run.sql(query).item()


def verdict(run):
    finding = run.summary()["verdict"]
    return finding["status"], finding["cause"]


def test_phases_agree_with_synchronized_timing(finish):
    model, optimizer = network()
    train(model, optimizer, loader())
    run = finish()

    for phase, expected_ms in synchronized_ms(model, optimizer).items():
        # Synchronized timing also pays for the wait until the phase's first kernel is launched.
        assert median_ms(run, phase) == pytest.approx(expected_ms, rel=TOLERANCE, abs=0.3), phase
    assert verdict(run) == ("COMPUTE-BOUND", "backward")


@pytest.mark.parametrize(("share", "status"), [(0.5, "COMPUTE-BOUND"), (3, "INPUT-BOUND")])
def test_loading_costs_only_what_the_gpu_does_not_hide(tmp_path, share, status):
    model, optimizer = network()
    step_s = sum(synchronized_ms(model, optimizer).values()) / 1000
    traceml.init(run_dir=tmp_path)
    try:
        train(model, optimizer, loader(load_s=share * step_s))
    finally:
        traceml.finish()

    assert verdict(traceml.load(tmp_path))[0] == status


def test_a_blocking_item_is_not_blamed(finish):
    train(*network(), loader(), after=lambda loss: loss.item())

    assert verdict(finish())[0] == "COMPUTE-BOUND"


def test_tiny_kernels_are_host_bound(finish):
    train(*network(width=64, depth=100), loader(rows=2, width=64, steps=200))

    assert verdict(finish()) == ("HOST-BOUND", "launch_overhead")


def test_large_copies_are_transfer_bound(finish):
    model = nn.Linear(WIDTH, 1).to(DEVICE)
    train(model, torch.optim.SGD(model.parameters(), lr=0), loader(rows=16 * ROWS))

    assert verdict(finish()) == ("TRANSFER-BOUND", "host_to_device")


def test_a_leak_is_memory_creep(finish):
    kept = []

    def leak(loss):
        kept.append(torch.empty(4 * 2**20, dtype=torch.uint8, device=DEVICE))

    train(*network(depth=2), loader(steps=400), after=leak)

    findings = [(f["status"], f["cause"]) for f in finish().summary()["findings"]]
    assert ("MEMORY CREEP", "gpu") in findings


def test_logging_and_deep_mode_never_synchronize_or_reset_the_peak(finish):
    model, optimizer = network(depth=3)
    batches, losses = loader(), []
    traceml.trace_model_instance(model)
    torch.empty(2**31, dtype=torch.uint8, device=DEVICE)

    def log(loss):
        losses.append(loss.detach())
        traceml.log(loss=loss)

    torch.cuda.set_sync_debug_mode("error")
    try:
        train(model, optimizer, batches, after=log)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    run = finish()
    logged = run.sql("select value from metrics where name = 'loss' order by step")["value"]
    assert logged.to_list() == [loss.item() for loss in losses]
    assert run.sql("select max(gpu_peak_bytes) from steps").item() >= 2**31
    assert torch.cuda.max_memory_allocated() >= 2**31
    layers_ms = run.summary()["layers"]["total"]["forward_ms"]
    assert layers_ms == pytest.approx(median_ms(run, "forward"), rel=0.2)


def test_a_whole_step_can_be_captured_and_replayed(finish):
    model, _ = network(depth=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    static = torch.zeros(ROWS, WIDTH, device=DEVICE)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model, optimizer, loader(steps=3))
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(static).sum().backward()
        optimizer.step()
    for batch in loader():
        with traceml.trace_step():
            static.copy_(batch, non_blocking=True)
            graph.replay()

    run = finish()
    assert median_ms(run, "forward") > 0.5 * median_ms(run, "wall")


def test_reduce_overhead_is_timed_on_the_device(finish):
    model, optimizer = network(depth=4)
    train(torch.compile(model, mode="reduce-overhead", fullgraph=True), optimizer, loader())

    run = finish()
    assert median_ms(run, "backward") > median_ms(run, "forward") > 0
    assert not any("stopped" in note for note in run.summary()["notes"])


def test_running_out_of_memory_names_the_step_phase_and_layer(finish):
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Upsample(size=2**20)).to(DEVICE)
    with pytest.raises(torch.OutOfMemoryError), traceml.trace_step(model):
        model(torch.ones(2**18, 1, 1, device=DEVICE))

    events = finish().sql("select kind, step, phase, layer from events").rows()
    assert events == [("out_of_memory", 0, "forward", "1")]
