"""Logs collectives and the waits for them. It issues none itself."""

import functools
import weakref
from types import MethodType
from typing import Any

import torch

from traceml.recorder.events import COLLECTIVE, WAIT, log
from traceml.recorder.hooks.wrapping import (
    Args,
    Token,
    around,
    hide_from_compiler,
    on_autograds_thread,
    wrap,
)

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

    def __init__(self, cls: Any, name: str, kind: int) -> None:
        self._cls = cls
        self._original = getattr(cls, name)
        self._wrapper = around(self._original, "sync", kind, joins=on_autograds_thread)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        return MethodType(
            self._wrapper if type(instance) is self._cls else self._original, instance
        )


_rebuilt: weakref.WeakSet[Any] = weakref.WeakSet()


def _begin_rebuild(args: Args, kwargs: Any) -> Token | None:
    """DDP asks in every forward, and waits for the others only the one time that it rebuilds."""
    log.uses_ddp = True
    return None if args[0] in _rebuilt else (None, args[0])


def _end_rebuild(token: Token, has_rebuilt: bool, error: BaseException | None) -> None:
    if has_rebuilt:
        _rebuilt.add(token[1])


@functools.cache
def hook_collectives() -> None:
    distributed = torch.distributed
    if not distributed.is_available():
        return
    group = distributed.ProcessGroup
    for name in list(vars(group)):
        if name.lstrip("_").startswith(_COLLECTIVES):
            setattr(group, name, _NativeMethod(group, name, COLLECTIVE))
        elif name in _POINT_TO_POINT:  # not counted, as ranks need not make as many
            setattr(group, name, _NativeMethod(group, name, WAIT))
    work = torch._C._distributed_c10d.Work
    work.wait = _NativeMethod(work, "wait", WAIT)
    # DDP waits in its forward too: to agree on new buckets, and to broadcast buffers.
    wrap(distributed.Reducer, "_rebuild_buckets", "sync", WAIT, _begin_rebuild, _end_rebuild)
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap(ddp, "_distributed_broadcast_coalesced", "sync", COLLECTIVE)
