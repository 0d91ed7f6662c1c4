"""Logs the wait for each batch of a DataLoader, and counts its samples."""

import functools
import queue
from collections.abc import Mapping
from threading import get_ident
from time import perf_counter_ns as clock
from typing import Any

from torch import Tensor
from torch.utils.data import dataloader

from traceml.recorder.errors import pass_on_if_the_jobs
from traceml.recorder.events import FETCH, ITER, NO_BATCH, log
from traceml.recorder.hooks.forward import look_at_evaluated
from traceml.recorder.hooks.prefetch import Prefetchers
from traceml.recorder.hooks.wrapping import (
    Args,
    Function,
    Token,
    disguise,
    drop_frame,
    failed,
    guarded,
    hide_from_compiler,
    is_compiling,
    wrap,
)

# How deep and how far into a batch of nested tuples and dicts to look for a tensor.
BATCH_DEPTH = 3
BATCH_PARTS = 16


def _logged(original: Function) -> Function:
    def fetch(iterator: Any) -> Any:
        if is_compiling():
            return original(iterator)
        is_logged = False
        try:
            # A loader and its iterators share one sampler, which no other loader has.
            sampler = getattr(iterator, "_index_sampler", None)
            if log.input_thread != get_ident():
                if log.input_thread:
                    _fetched_elsewhere(iterator, sampler)
                return original(iterator)
            if log.wants_loaders or log.evaluated:
                _look_at_loader(iterator, sampler)
            was_busy, is_logged = log.busy, True
            try:
                log.busy = True
                log.add((FETCH, id(sampler), clock()))
                batch = original(iterator)
            finally:
                log.busy = was_busy
            log.add((-FETCH, _count_samples(batch, getattr(sampler, "batch_size", None)), clock()))
            return batch
        except BaseException as error:
            drop_frame(error)
            if is_logged:
                failed(FETCH, error)
            raise

    return disguise(fetch, original)


@hide_from_compiler
def _count_samples(batch: Any, batch_size: Any, depth: int = 0) -> int:
    """How many samples a batch holds, or 0 where it does not show."""
    try:
        if isinstance(batch, (list, tuple)):
            parts: Any = batch
        elif isinstance(batch, (dict, Mapping)):
            parts = type(batch).values(batch)  # in a dict with attributes, a key may hide it
        elif isinstance(batch, Tensor):
            parts = (batch,)
        else:
            return batch.shape[0] if type(batch).__name__ == "ndarray" and batch.ndim else 0
        looked = 0
        for part in parts:
            if isinstance(part, Tensor) and part.ndim:
                # Tensors that were not stacked are one sample each, as in object detection.
                if depth and parts is batch and len(batch) == batch_size:
                    return len(batch)
                found: int = part.size(0)
                # A first dimension beyond the loader's batch size is time, or packed tokens.
                return batch_size if type(batch_size) is int and batch_size < found else found
            if (looked := looked + 1) == BATCH_PARTS:
                break
        if depth < BATCH_DEPTH:
            return _count_samples(next(iter(parts), None), batch_size, depth + 1)
    except Exception as error:  # noqa: BLE001 - from the methods of the job's own batch
        pass_on_if_the_jobs(error)
    return 0


@guarded
def _look_at_loader(iterator: Any, sampler: Any) -> None:
    look_at_evaluated()
    if log.wants_loaders and sampler is not None:
        log.owner.saw_loader(None if log.busy else id(sampler), iterator)


@guarded
def _fetched_elsewhere(iterator: Any, sampler: Any) -> None:
    """Loading on another thread is not input. Waiting for that thread is."""
    if log.wants_loaders and sampler is not None:
        log.owner.saw_loader(None, iterator)
    _prefetchers.saw_fetch(sampler)


# For the other sources of batches, which are hooked with `around`.


def fetch_token(source: int, sampler: Any) -> Token:
    look_at_evaluated()
    return source, getattr(sampler, "batch_size", None)


def end_fetch(token: Token, batch: Any, error: BaseException | None) -> int | str | None:
    if error is not None:
        return NO_BATCH if isinstance(error, queue.Empty) else None
    return NO_BATCH if batch is None else _count_samples(batch, token[1])


def _begin_iter(args: Args, kwargs: Any) -> Token:
    source = id(args[0]._index_sampler)
    if log.wants_loaders:
        log.owner.saw_loader(source, None)
    return fetch_token(source, None)


_prefetchers = Prefetchers(fetch_token, end_fetch)


@functools.cache
def hook_loaders() -> None:
    wrap(dataloader.DataLoader, "__iter__", "input", ITER, _begin_iter, busy=True)
    iterator = dataloader._BaseDataLoaderIter
    iterator.__next__ = _logged(iterator.__next__)
