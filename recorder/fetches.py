"""Times the wait for each batch: from a DataLoader, a prefetch thread or `trace_input`."""

import functools
import queue
from concurrent.futures import Future
from threading import get_ident
from typing import TYPE_CHECKING, Any

from torch.utils.data import dataloader

from traceml.recorder.patches import hide_from_compiler, wrap
from traceml.recorder.survey import count_samples
from traceml.recorder.timeline import INPUT, OTHER

if TYPE_CHECKING:
    from traceml.recorder.loop import Loop

# The displaced slot, whether the call is iter(), and the loader's batch size.
Token = tuple[int, bool, Any]
Args = tuple[Any, ...]
# Jobs start a prefetch thread and a queue for each epoch, and only the latest few matter.
MAX_REMEMBERED = 64


@hide_from_compiler
class Prefetchers:
    """Threads that read a loader for the training thread, and the queues that they fill."""

    def __init__(self) -> None:
        self.threads: dict[int, None] = {}
        self.queues: dict[int, None] = {}
        self.batch_size: Any = None
        self.unclaimed = False  # one has fetched since the training thread last asked a Future

    @staticmethod
    def remember(ids: dict[int, None], key: int) -> None:
        if key not in ids:
            ids[key] = None
            for old in list(ids)[:-MAX_REMEMBERED]:
                ids.pop(old, None)


def begin_fetch(loop: "Loop", source: int, is_iter: bool, batch_size: Any) -> Token | None:
    timeline = loop.timeline
    if loop.fetching or loop.evaluating or loop.thread != get_ident():
        return None
    if INPUT < timeline.top < OTHER or (loop.step is None and not loop.begin()):
        return None
    if loop.turns.waiting:
        loop.end_step_by_optimizer()
    outer = timeline.enter(INPUT)
    loop.batches.fetching(source)
    loop.fetching = loop.turns.fetched = True
    loop.idle = False
    return outer, is_iter, batch_size


def end_fetch(loop: "Loop", token: Token, batch: Any, error: BaseException | None) -> None:
    outer, is_iter, batch_size = token
    batches = loop.batches
    loop.fetching = False
    if error is not None:
        if isinstance(error, Exception) and not isinstance(error, StopIteration | queue.Empty):
            loop.note_error(error)
    elif is_iter:
        batches.open_epoch_start = True
    elif batch is not None:
        batches.open_count += 1
        batches.open_samples += count_samples(batch, batch_size)
    loop.timeline.enter(outer)
    if error is not None or batches.validating:
        batches.fetched(exhausted=isinstance(error, StopIteration))


def _begin_iter(loop: "Loop", args: Args, kwargs: Any) -> Token | None:
    if loop.thread != get_ident():
        return None
    loader = args[0]
    loop.survey.saw_dataset(loader.dataset)
    # A loader and its iterators share one sampler, which no other loader has.
    return begin_fetch(loop, id(loader._index_sampler), True, None)


def _begin_next(loop: "Loop", args: Args, kwargs: Any) -> Token | None:
    iterator = args[0]
    sampler = getattr(iterator, "_index_sampler", None)
    batch_size = getattr(sampler, "batch_size", None)
    here = loop.thread == get_ident()
    if loop.survey.wants_loader and sampler is not None:
        loop.survey.saw_loader(id(sampler) if here and not loop.fetching else None, iterator)
    if here:
        return begin_fetch(loop, id(sampler), False, batch_size)
    prefetchers = loop.prefetchers
    prefetchers.remember(prefetchers.threads, get_ident())
    prefetchers.batch_size, prefetchers.unclaimed = batch_size, True
    _hook_handovers()
    return None


def _begin_put(loop: "Loop", args: Args, kwargs: Any) -> None:
    if get_ident() in loop.prefetchers.threads:
        loop.prefetchers.remember(loop.prefetchers.queues, id(args[0]))


def _begin_get(loop: "Loop", args: Args, kwargs: Any) -> Token | None:
    if id(args[0]) not in loop.prefetchers.queues:
        return None
    return begin_fetch(loop, id(args[0]), False, loop.prefetchers.batch_size)


def _begin_result(loop: "Loop", args: Args, kwargs: Any) -> Token | None:
    prefetchers = loop.prefetchers
    if not prefetchers.unclaimed or loop.thread != get_ident():
        return None
    prefetchers.unclaimed = False
    return begin_fetch(loop, id(prefetchers), False, prefetchers.batch_size)


@functools.cache
def _hook_handovers() -> None:
    wrap(queue.Queue, "put", "input", _begin_put, end_fetch)
    wrap(queue.Queue, "get", "input", _begin_get, end_fetch)
    wrap(Future, "result", "input", _begin_result, end_fetch)


@functools.cache
def hook_loaders() -> None:
    wrap(dataloader.DataLoader, "__iter__", "input", _begin_iter, end_fetch)
    wrap(dataloader._BaseDataLoaderIter, "__next__", "input", _begin_next, end_fetch)
