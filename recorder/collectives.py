"""Times collectives and the waits for them as `sync`. It issues none itself."""

import functools
from types import MethodType
from typing import Any

import torch

from traceml.recorder.loop import Loop
from traceml.recorder.patches import Begin, around, hide_from_compiler, wrap
from traceml.recorder.timeline import COMPILE, SYNC

# Every function of torch.distributed ends in one of these, however the job imported it. The
# functions themselves are left alone, because the compiler and P2POp know them by identity.
_COLLECTIVES = (
    "allgather",
    "allreduce",
    "all_gather",
    "all_to_all",
    "alltoall",
    "barrier",
    "broadcast",
    "gather",
    "monitored_barrier",
    "reduce",
    "scatter",
)
_POINT_TO_POINT = ("send", "recv", "recv_anysource")


@hide_from_compiler
class _NativeMethod:
    """Hooks a method of a C++ class, but not for Python subclasses of it.

    For those, C++ would take our wrapper for an override, and call it again for ever.
    """

    def __init__(self, cls: Any, name: str, begin: Begin) -> None:
        self._cls = cls
        self._original = getattr(cls, name)
        self._wrapper = around(self._original, "sync", begin, Loop.leave)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        return MethodType(
            self._wrapper if type(instance) is self._cls else self._original, instance
        )


def _begin_wait(loop: Loop, args: Any, kwargs: Any) -> int | None:
    if loop.timeline.top == COMPILE or not loop.is_training_thread():
        return None
    if not loop.session.is_writing:  # it is a rank, and may hang before its first step
        loop.session.start_writing()
    return loop.timeline.enter(SYNC)


def _begin_collective(loop: Loop, args: Any, kwargs: Any) -> int | None:
    outer = _begin_wait(loop, args, kwargs)
    loop.collectives += outer is not None
    return outer


def _begin_ddp_forward(loop: Loop, args: Any, kwargs: Any) -> int | None:
    loop.uses_ddp = True
    return _begin_wait(loop, args, kwargs)


@functools.cache
def hook_collectives() -> None:
    distributed = torch.distributed
    if not distributed.is_available():
        return
    group = distributed.ProcessGroup
    for name in list(vars(group)):
        if name.lstrip("_").startswith(_COLLECTIVES):
            setattr(group, name, _NativeMethod(group, name, _begin_collective))
        elif name in _POINT_TO_POINT:  # not counted, as ranks need not make as many
            setattr(group, name, _NativeMethod(group, name, _begin_wait))
    work = torch._C._distributed_c10d.Work
    work.wait = _NativeMethod(work, "wait", _begin_wait)
    # DDP waits in its forward too: to agree on new buckets, and to broadcast buffers.
    wrap(distributed.Reducer, "_rebuild_buckets", "sync", _begin_ddp_forward, Loop.leave)
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap(ddp, "_distributed_broadcast_coalesced", "sync", _begin_collective, Loop.leave)
