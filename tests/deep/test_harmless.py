import copy
import gc
import inspect
import io
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import traceml
from tests.deep.models import TOKENS, Block, Transformer, least, train


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_results_are_the_same_bit_for_bit(recording, reentrant):
    def outcome(prepare):
        torch.manual_seed(0)
        model = prepare(Transformer(reentrant=reentrant))
        losses = train(model, TOKENS, 5, torch.optim.AdamW(model.parameters()))
        return losses, [p.tolist() for p in model.parameters()], torch.get_rng_state().tolist()

    assert outcome(lambda model: model) == outcome(traceml.trace_model_instance)
    assert "blocks.2.mlp.1" in least(recording(), "forward_ms")


def test_copies_and_pickles_hold_nothing_of_ours(recording):
    def pickled(model):
        buffer = io.BytesIO()
        torch.save(model, buffer)
        return buffer.getvalue()

    model = nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2))
    attributes = [set(vars(module)) for module in model.modules()]
    traceml.trace_model_instance(model)
    with traceml.trace_step(model):  # a sampled step
        output = model(torch.ones(1, 2))[0]
        twin = copy.deepcopy(model)
        assert b"traceml" not in pickled(model) + pickled(twin)
        assert [set(vars(module)) for module in model.modules()] == attributes
        twin(torch.ones(50, 2))
        output.sum().backward()

    assert least(recording(), "activation_bytes")["0"] == 8


def test_no_tensor_and_no_model_is_kept_alive(recording):
    model = traceml.trace_model_instance(Transformer())
    outputs = []
    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.ReLU, Block)):
            module.register_forward_hook(lambda _, __, out: outputs.append(weakref.ref(out)))
    gc.disable()
    try:
        with traceml.trace_step():
            model(TOKENS).sum().backward()
            model(TOKENS)  # a graph that is dropped without a backward pass
            assert outputs and not any(output() is not None for output in outputs)
    finally:
        gc.enable()
    weight = weakref.ref(model.embed.weight)
    del model, module
    gc.collect()
    assert weight() is None


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.linear(x).sin()
        torch._dynamo.graph_break()
        return self.linear(x).cos()


def compile_whole(model, backend):
    return torch.compile(model, backend=backend)


def compile_in_place(model, backend):
    model.compile(backend=backend)
    return model


def compile_a_block(model, backend):
    model[1] = torch.compile(model[1], backend=backend)
    return model


def compile_a_function(model, backend):
    return torch.compile(lambda x: model(x) * 2, backend=backend)


@pytest.mark.parametrize("graph_break", [False, True], ids=["whole", "broken"])
@pytest.mark.parametrize(
    "compiled", [compile_whole, compile_in_place, compile_a_block, compile_a_function]
)
def test_the_compiler_sees_no_difference_and_the_report_says_what_is_hidden(
    recording, compiled, graph_break
):
    def graphs(prepare):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        backend = CompileCounter()
        inner = Broken() if graph_break else nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        model = prepare(nn.Sequential(nn.Linear(4, 4), inner))
        forward = compiled(model, backend)
        with warnings.catch_warnings(record=True) as caught:
            for _ in range(6):  # some of them sampled
                with traceml.trace_step():
                    forward(torch.ones(4)).sum().backward()
        return backend.frame_count, backend.op_count, len(caught)

    with mock.patch.object(nn.Module, "_call_impl", inspect.unwrap(nn.Module._call_impl)):
        plain = graphs(lambda model: model)
    traced = graphs(traceml.trace_model_instance)
    assert traced[:2] == plain[:2] and traced[2] <= plain[2]
    notes = " ".join(recording().summary()["notes"])
    # compile() on one of torch's own containers finds nothing to compile, and so hides nothing.
    assert ("cannot see inside torch.compile" in notes) == (traced[0] > 0)


def test_a_compiled_block_is_timed_as_one_layer_under_its_own_name(recording):
    torch._dynamo.reset()
    model = Transformer()
    model.blocks[1].extra = nn.Identity()
    model.blocks[1] = torch.compile(model.blocks[1], backend="aot_eager", fullgraph=True)
    train(traceml.trace_model_instance(model), TOKENS, 3)

    rows = least(recording(), "forward_ms", "backward_ms", "parameter_bytes")
    assert min(rows["blocks.1"][:2]) > 0
    assert rows["blocks.1.norm"] == (0, 0, 64)


def test_the_end_of_a_recording_does_not_make_a_model_recompile(recording):
    torch._dynamo.reset()
    backend = CompileCounter()
    model = traceml.trace_model_instance(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    train(compiled, torch.ones(4), 1)
    recording()

    compiled(torch.ones(4))
    assert backend.frame_count == 1


def test_tracing_and_scripting_still_work(recording):
    model = traceml.trace_model_instance(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    x = torch.ones(1, 2)
    with traceml.trace_step(), warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        forms = (
            torch.jit.trace(model, x) if hasattr(torch.jit, "trace") else model,
            torch.fx.symbolic_trace(model),
            torch.export.export(model, (x,)).module(),
            torch.vmap(model),
        )
        assert all(torch.equal(form(x), model(x)) for form in forms)
    assert not any("stopped" in note for note in recording().summary()["notes"])


def test_a_fault_of_ours_ends_deep_mode_and_not_training(recording, monkeypatch, swallowed):
    monkeypatch.setattr("traceml.recorder.deep.sample.size_bytes", lambda tensor: 1 / 0)
    model = traceml.trace_model_instance(nn.Linear(2, 2))

    assert len(train(model, torch.ones(2), 3)) == 3
    summary = recording().summary()
    assert summary["run"]["steps"] == 3
    assert any("ZeroDivisionError" in note for note in summary["notes"])
    assert "ZeroDivisionError" in swallowed()


class _FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Greedy(nn.Module):
    phase = None

    def forward(self, x):
        if self.phase == "forward":
            torch.empty(2**60, dtype=torch.uint8)
        return _FailInBackward.apply(x) if self.phase == "backward" else x


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("step", [2, 6], ids=["sampled", "unsampled"])
def test_the_layer_that_ran_out_of_memory_is_named(recording, phase, step):
    model = Transformer()
    model.blocks[1].extra = Greedy()
    train(traceml.trace_model_instance(model), TOKENS, step)
    model.blocks[1].extra.phase = phase
    with pytest.raises(RuntimeError, match="memory"):
        train(model, TOKENS, 1)

    events = recording().sql("select kind, step, phase, layer from events").rows()
    assert events == [("out_of_memory", step, phase, "blocks.1.extra")]


def test_an_exception_that_refuses_attributes_passes_through_a_layer(recording, tmp_path):
    class Frozen(Exception):
        def __setattr__(self, name, value):
            raise AttributeError(name)

    class Raising(nn.Linear):
        def forward(self, x):
            raise Frozen

    traceml.finish()
    traceml.init(mode="manual", run_dir=tmp_path / "manual")  # deep mode's hook is the only one
    with pytest.raises(Frozen):
        traceml.trace_model_instance(Raising(2, 2))(torch.ones(2))
