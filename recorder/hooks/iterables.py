"""What `trace_input` returns: stand-ins that keep the length and attributes of what they time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar, cast

from torch.utils.data import dataloader

from traceml.recorder.events import ALWAYS, FETCH, ITER, WATCHED, log
from traceml.recorder.hooks.loaders import end_fetch, fetch_token
from traceml.recorder.hooks.wrapping import Args, Token, around, hide_from_compiler

_T = TypeVar("_T")


def _begin_iter(args: Args, kwargs: Any) -> Token:
    log.add((WATCHED, "input", 0))
    return fetch_token(id(args[0]), None)


def _begin_next(args: Args, kwargs: Any) -> Token:
    iterator, source = args[0]._timed, args[0]._source
    log.add((WATCHED, "input", 0))
    if not isinstance(iterator, dataloader._BaseDataLoaderIter):
        return fetch_token(source, None)
    if log.wants_loaders:
        log.owner.saw_loader(source, iterator)
    return fetch_token(source, iterator._index_sampler)


_timed_iter = around(iter, ALWAYS, ITER, _begin_iter, busy=True)


@hide_from_compiler
class TimedIterable(Generic[_T]):
    def __init__(self, iterable: Iterable[_T], start_recording: Callable[[], object]) -> None:
        self._timed: Any = iterable
        self._start_recording = start_recording

    def __iter__(self) -> Iterator[_T]:
        self._start_recording()
        return TimedIterator(_timed_iter(self._timed), id(self._timed))

    def __len__(self) -> int:
        return len(self._timed)

    def __bool__(self) -> bool:
        return bool(self._timed)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_timed"), name)


class TimedIterator(TimedIterable[_T]):
    @hide_from_compiler
    def __init__(self, iterator: Iterator[_T], source: int) -> None:
        self._timed, self._source = iterator, source

    def __iter__(self) -> Self:
        return self

    def _next(self) -> _T:
        return cast(_T, next(self._timed))

    __next__ = around(_next, ALWAYS, FETCH, _begin_next, end_fetch, busy=True)
