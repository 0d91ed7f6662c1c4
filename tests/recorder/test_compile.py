"""torch.compile makes the same graphs with the recorder as without it."""

import pytest
import torch
from torch import nn

import traceml
from tests.recorder.jobs import X, loader, spend

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:The .grad attribute", "ignore::DeprecationWarning"
)


class Inner(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = Inner(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        with traceml.phase("block"):
            traceml.log(rows=2)
            return self.layers(x) + x


class Compiler:
    """A backend that takes 100 ms for a graph, which then takes 10 ms to run."""

    def __init__(self):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append([node.op for node in graph.graph.nodes])
        spend(100)
        return lambda *args: (spend(10), graph(*args))[1]

    def outcome(self):
        counters = torch._dynamo.utils.counters
        return self.graphs, sum(counters["graph_break"].values())


def train(how, compiler):
    class Model(Block):  # a class that no earlier recording has seen
        pass

    torch.manual_seed(0)
    model = call = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = optimizer.step
    options = {"backend": compiler, "fullgraph": True}
    if how == "hooked model":
        model.layers.register_forward_hook(lambda module, args, output: output * 2)
    if how in ("model", "hooked model"):
        call = torch.compile(model, **options)
    elif how == "in place":
        model.compile(**options)
    elif how == "inner block":
        model.layers.compile(**options)
    elif how in ("function", "function after eager steps"):
        call = torch.compile(lambda x: model(x), **options)
    elif how == "optimizer":
        step = torch.compile(optimizer.step, backend=compiler)

    def whole(x, call):
        optimizer.zero_grad()
        loss = call(x).sum()
        loss.backward()
        step()
        return loss

    if how == "whole step":
        whole = torch.compile(whole, backend=compiler)
    losses = []
    for epoch in range(3):
        eager = how == "function after eager steps" and epoch == 0
        losses += [whole(x, model if eager else call).item() for x in loader(2)]
    traceml.finish()
    return [*losses, whole(X, call).item()]


@pytest.mark.parametrize(
    "how",
    [
        "model",
        "hooked model",
        "in place",
        "inner block",
        "function",
        "function after eager steps",
        "optimizer",
        "whole step",
    ],
)
def test_no_extra_graph_break_recompile_or_warning(record, how):
    compiler = Compiler()
    bare = train(how, compiler), compiler.outcome()
    compiler = Compiler()
    with record() as run:
        assert (train(how, compiler), compiler.outcome()) == bare
    assert len(run.times) == 6
    assert sum(times.get("compile", 0) for times in run.times) == 100 * len(compiler.graphs)
    assert run.table("events") == []
    if how in ("model", "hooked model", "in place", "inner block"):
        phase = "other" if how == "inner block" else "forward"  # it runs in phase("block")
        assert [times[phase] for times in run.times] == [10] * 6
        assert run.environment["model.compiled"] == "true"
        assert run.environment["model.class"] == "Model"
    if how == "function":
        assert run.column("forward_us") == [None] * 6
        assert "compiled function" in run.ranks[0]["notes"][0]


def test_a_recompile_is_timed_and_its_reason_and_place_are_kept(record):
    model = torch.compile(Block(), backend=Compiler(), dynamic=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with record() as run:
        for rows in (2, 2, 3, 3):
            model(torch.ones(rows, 4)).sum().backward()
            optimizer.step()
    assert [times.get("compile") for times in run.times] == [100, None, 100, None]
    (event,) = run.table("events")
    assert (event["kind"], event["step"]) == ("recompile", 2)
    assert "size mismatch" in event["detail"]
    assert "test_compile.py:" in event["location"]


def test_starting_to_record_does_not_recompile_what_is_compiled(record):
    compiler = Compiler()
    model = torch.compile(Block(), backend=compiler, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(X)
    with record() as run:
        for _ in range(5):
            model(X).sum().backward()
            optimizer.step()
    assert len(compiler.graphs) == 1
    assert run.times == [{"forward": 10}] * 5
