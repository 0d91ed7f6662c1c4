"""Hooks that only a CUDA job pays for: copies to the device, and replays of CUDA graphs."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch

from traceml.recorder.patches import End, Function, Patches, around, hide_from_compiler
from traceml.recorder.timeline import OTHER

if TYPE_CHECKING:
    from traceml.recorder.loop import Loop

Timed = Callable[[Function, str], Function]


@hide_from_compiler
class _CopyMethod:
    """Stands in for a method of `torch.Tensor`, for plain tensors on one side of the bus only.

    `torch.Tensor.to` stays torch's own object. Lazy modules, torchvision's tensors and other
    subclasses look it up in tables of their own, and would not find a wrapper there.
    """

    def __init__(self, original: Any, side: str, uploads: Function, timed: Timed) -> None:
        timed_original = timed(original, "h2d")

        def copy(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            method = timed_original if uploads(args, kwargs) else original
            return method(tensor, *args, **kwargs)

        self._original = original
        self._side = side
        self._copy = hide_from_compiler(copy)

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if type(tensor) is torch.Tensor and getattr(tensor, self._side):
            return MethodType(self._copy, tensor)
        return self._original.__get__(tensor, owner)


@hide_from_compiler
def _to_cuda(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    target = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if isinstance(target, torch.device):
        return bool(target.type == "cuda")
    if isinstance(target, str):
        return target.startswith("cuda")
    return bool(target.is_cuda) if isinstance(target, torch.Tensor) else type(target) is int


@hide_from_compiler
def _from_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    source = args[0] if args else kwargs.get("other")
    return isinstance(source, torch.Tensor) and bool(source.is_cpu)


def hook_copies(patches: Patches, timed: Timed) -> None:
    # The compiler takes a snapshot of Tensor's methods as it is imported, and must see torch's.
    # Building any optimizer has imported it already.
    from torch._dynamo.symbolic_convert import InstructionTranslator

    methods = {
        name: _CopyMethod(getattr(torch.Tensor, name), side, uploads, timed)
        for name, side, uploads in (
            ("to", "is_cpu", _to_cuda),
            ("cuda", "is_cpu", lambda args, kwargs: True),
            ("copy_", "is_cuda", _from_cpu),
        )
    }

    def step_aside_during(trace: Function) -> Function:
        """It also reads the class's dictionary as it traces, and would break the graph at ours."""

        def run(*args: Any, **kwargs: Any) -> Any:
            hooked = [name for name in methods if vars(torch.Tensor).get(name) is methods[name]]
            originals = Patches()
            for name in hooked:
                originals.replace(torch.Tensor, name, lambda original: original)
            try:
                return trace(*args, **kwargs)
            finally:
                originals.undo()

        return functools.update_wrapper(run, trace)

    patches.replace(InstructionTranslator, "run", step_aside_during)
    for name, method in methods.items():
        patches.replace(torch.Tensor, name, lambda original, method=method: method)  # type: ignore[misc]


def hook_graphs(patches: Patches, timed: Timed) -> None:
    """Replays run none of the job's Python, so no other hook sees their compute or their steps."""
    captured_in: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
    whole_steps: weakref.WeakSet[Any] = weakref.WeakSet()

    def graph_of(loop: "Loop", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0]

    def capture_began(loop: "Loop", graph: Any, *outcome: Any) -> None:
        captured_in[graph] = loop.step

    def capture_ended(loop: "Loop", graph: Any, *outcome: Any) -> None:
        if captured_in.pop(graph, loop.step) != loop.step:
            whole_steps.add(graph)

    def replayed(loop: "Loop", graph: Any, *outcome: Any) -> None:
        # reduce-overhead and make_graphed_callables replay inside a phase that is being timed.
        if loop.timeline.top >= OTHER and loop.is_training_thread():
            loop.session.note(
                "The job replays CUDA graphs. A replay counts as forward, with any backward and "
                "optimizer work that was captured in it."
            )
            if graph in whole_steps:
                loop.end_step_by_optimizer()

    def then(end: End) -> Callable[[Function], Function]:
        return lambda original: around(original, "forward", graph_of, end)

    patches.replace(torch.cuda.CUDAGraph, "capture_begin", then(capture_began))
    patches.replace(torch.cuda.CUDAGraph, "capture_end", then(capture_ended))
    patches.replace(torch.cuda.CUDAGraph, "replay", lambda f: then(replayed)(timed(f, "forward")))
