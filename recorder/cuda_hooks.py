"""Hooks that only a CUDA job pays for: copies to the device, and replays of CUDA graphs."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch

from traceml.recorder.patches import Function, Patches, around, hide_from_compiler
from traceml.recorder.timeline import FORWARD, OTHER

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

    # The compiler compares this with the original to see whether a subclass overrides the method.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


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
    import torch._dynamo.variables.tensor

    for name, side, uploads in (
        ("to", "is_cpu", _to_cuda),
        ("cuda", "is_cpu", lambda args, kwargs: True),
        ("copy_", "is_cuda", _from_cpu),
    ):
        wrap = functools.partial(_CopyMethod, side=side, uploads=uploads, timed=timed)
        patches.replace(torch.Tensor, name, wrap)


def hook_graphs(patches: Patches) -> None:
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

    def begin_replay(loop: "Loop", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # reduce-overhead and make_graphed_callables replay inside a phase that is being timed.
        if loop.timeline.top < OTHER or loop.step is None or not loop.is_training_thread():
            return None
        loop.batches.train(())
        return args[0], loop.timeline.enter(FORWARD)

    def end_replay(loop: "Loop", token: Any, *outcome: Any) -> None:
        graph, outer = token
        loop.timeline.enter(outer)
        loop.session.note(
            "The job replays CUDA graphs. A replay counts as forward, with any backward and "
            "optimizer work that was captured in it."
        )
        if graph in whole_steps:
            loop.end_step_by_optimizer()

    for name, begin, end in (
        ("capture_begin", graph_of, capture_began),
        ("capture_end", graph_of, capture_ended),
        ("replay", begin_replay, end_replay),
    ):
        wrap = functools.partial(around, hook="forward", begin=begin, end=end)
        patches.replace(torch.cuda.CUDAGraph, name, wrap)
