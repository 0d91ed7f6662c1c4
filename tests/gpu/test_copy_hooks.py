"""The copy hooks are on torch.Tensor, so they must be invisible to everything built on it."""

import pickle
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from traceml.recorder.hooks import cuda as cuda_hooks
from traceml.recorder.hooks.wrapping import Patches


@pytest.fixture
def hook(monkeypatch):
    """Installs the hooks, and gives the arguments of each copy that they take for an upload."""
    patches, uploads = Patches(), []
    monkeypatch.setattr(
        cuda_hooks, "around", lambda *_: lambda _, *args, **kw: uploads.append(args)
    )

    def install():
        cuda_hooks.hook_copies(patches)
        return uploads

    yield install
    patches.undo()


def test_only_copies_to_cuda_are_timed(hook):
    uploads, x = hook(), torch.ones(2)

    for target in ("cuda", "cuda:1", torch.device("cuda", 0), 0):
        x.to(target)
    x.to(device="cuda", non_blocking=True)
    x.cuda()
    assert len(uploads) == 6

    assert x.to("cpu") is x and x.to(x) is x and x.to() is x and x.copy_(x) is x
    assert x.to(torch.half).dtype == x.to(dtype=torch.half).dtype == torch.half
    assert x.to("meta").is_meta
    assert len(uploads) == 6
    with pytest.raises(TypeError, match="positional arguments"):
        x.to(1.5, 2.5, 3.5, 4.5, 5.5)


class Labelled(torch.Tensor):
    """Knows `to` by identity, as torchvision's tensors and torch's lazy parameters do."""

    TO = torch.Tensor.to

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "to" if func is cls.TO else super().__torch_function__(func, types, args, kwargs)


def test_code_that_knows_the_method_by_identity_still_does(hook):
    original = torch.Tensor.to
    hook()

    assert pickle.loads(pickle.dumps(torch.Tensor.to)) is original
    assert torch.ones(1).as_subclass(Labelled).to(torch.half) == "to"
    assert torch.nn.LazyLinear(2).to(torch.half).weight.dtype == torch.half


class Plain(torch.Tensor):
    pass


def casts(x):
    y = torch.empty_like(x).copy_(x.to(torch.double).to("cpu"))
    return torch.Tensor.to(y, torch.half) + 1


def casts_around_a_break(x):
    y = x.to(torch.double)
    torch._dynamo.graph_break()
    return skipped(y).to(torch.half) + 1


@torch.compiler.disable(recursive=False)
def skipped(x):
    return x.to(torch.float)


@pytest.mark.parametrize("function", [casts, casts_around_a_break])
@pytest.mark.parametrize("kind", ["tensor", "subclass", "default device"])
def test_the_compiler_sees_no_difference(hook, function, kind):
    if kind == "subclass" and torch.__version__ < "2.6":
        pytest.skip("this torch cannot compile a plain subclass")

    def graphs(between):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        backend = CompileCounter()
        compiled = torch.compile(function, backend=backend, fullgraph=function is casts)
        x = torch.ones(2).as_subclass(Plain) if kind == "subclass" else torch.ones(2)
        with warnings.catch_warnings(record=True) as caught:
            for _ in range(2):
                if kind == "default device":
                    with torch.device("cpu"):
                        assert compiled(x).tolist() == [2, 2]
                else:
                    assert compiled(x).tolist() == [2, 2]
                between()
        frames = torch._dynamo.utils.counters["frames"]["total"]
        return backend.frame_count, backend.op_count, frames, len(caught)

    graphs(lambda: None)  # one-time warnings
    plain = graphs(lambda: None)
    installed = []
    assert graphs(lambda: installed or installed.append(hook())) == plain  # hooked after compiling
    assert graphs(lambda: None) == plain  # and before
