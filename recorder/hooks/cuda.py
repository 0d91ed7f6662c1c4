"""Hooks that only a CUDA job pays for: copies to the device, and replays of CUDA graphs."""

import functools
from types import MethodType
from typing import Any

import torch

from traceml.recorder.events import CAPTURE, COPY, REPLAY, log
from traceml.recorder.hooks.wrapping import (
    NO_SUBJECT,
    Args,
    Function,
    Patches,
    Token,
    around,
    hide_from_compiler,
    trains_here,
)


@hide_from_compiler
class _CopyMethod:
    """Stands in for a method of `torch.Tensor`, for plain tensors on one side of the bus only.

    `torch.Tensor.to` stays torch's own object. Lazy modules, torchvision's tensors and other
    subclasses look it up in tables of their own, and would not find a wrapper there.
    """

    def __init__(self, original: Any, side: str, uploads: Function) -> None:
        timed = around(original, "h2d", COPY)

        def copy(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            method = timed if uploads(args, kwargs) else original
            return method(tensor, *args, **kwargs)

        self._original = original
        self._side = side
        self._copy = hide_from_compiler(copy)

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if type(tensor) is torch.Tensor and getattr(tensor, self._side):
            return MethodType(self._copy, tensor)
        return self._original.__get__(tensor, owner)


@hide_from_compiler
def _to_cuda(args: Args, kwargs: dict[str, Any]) -> bool:
    target = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if isinstance(target, torch.device):
        return bool(target.type == "cuda")
    if isinstance(target, str):
        return target.startswith("cuda")
    return bool(target.is_cuda) if isinstance(target, torch.Tensor) else type(target) is int


@hide_from_compiler
def _from_cpu(args: Args, kwargs: dict[str, Any]) -> bool:
    source = args[0] if args else kwargs.get("other")
    return isinstance(source, torch.Tensor) and bool(source.is_cpu)


def hook_copies(patches: Patches) -> None:
    # The compiler takes a snapshot of Tensor's methods as it is imported, and must see torch's.
    # Building any optimizer has imported it already.
    from torch._dynamo.symbolic_convert import InstructionTranslator

    methods = {
        name: _CopyMethod(getattr(torch.Tensor, name), side, uploads)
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
                originals.replace(torch.Tensor, name, getattr(torch.Tensor, name))
            try:
                return trace(*args, **kwargs)
            finally:
                originals.undo()

        return functools.update_wrapper(run, trace)

    patches.replace(InstructionTranslator, "run", step_aside_during(InstructionTranslator.run))
    for name, method in methods.items():
        patches.replace(torch.Tensor, name, method)


def _capture_began(token: Token, result: Any, error: BaseException | None) -> None:
    if error is None:
        log.add((CAPTURE, token[0], 0))


def _end_capture(args: Args, kwargs: Any) -> Token:
    log.add((CAPTURE, None, 0))
    return NO_SUBJECT


def hook_graphs(patches: Patches, note: Function) -> None:
    """Replays run none of the job's Python, so no other hook sees their compute or their steps."""

    def begin_replay(args: Args, kwargs: Any) -> Token | None:
        # reduce-overhead and make_graphed_callables replay inside a phase that is being timed.
        if log.busy:
            return None
        note(
            "The job replays CUDA graphs. A replay counts as forward, with any backward and "
            "optimizer work that was captured in it."
        )
        return (id(args[0]),)

    newer = getattr(getattr(torch, "accelerator", None), "Graph", None)
    for graph in filter(None, (torch.cuda.CUDAGraph, newer)):
        for method, *hook in (
            ("capture_begin", 0, lambda args, kwargs: (id(args[0]),), _capture_began),
            ("capture_end", 0, _end_capture),
            ("replay", REPLAY, begin_replay),
        ):
            hooked = around(getattr(graph, method), "forward", *hook, joins=trains_here)  # type: ignore[arg-type]
            patches.replace(graph, method, hooked)
