"""Logs the training thread's wait for batches that another thread takes from a loader."""

import queue
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from threading import local
from types import SimpleNamespace
from typing import Any

from traceml.recorder.events import FETCH, log
from traceml.recorder.hooks.wrapping import Args, End, Token, around, wrap


class Prefetchers:
    """Learns which queues and futures carry batches, and which lines of the job wait for them."""

    def __init__(self, fetch_token: Callable[[int, Any], Token], end_fetch: End) -> None:
        self._fetch_token, self._end_fetch = fetch_token, end_fetch
        self._sampler: Any = None  # stands for the loader's, which must not be kept alive
        self._this_thread = local()
        self._holders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lines: set[tuple[int, int]] = set()

    def saw_fetch(self, sampler: Any) -> None:
        """Jobs without such a thread do not pay for hooks on queues."""
        self._this_thread.fetches = True
        is_first = self._sampler is None
        self._sampler = SimpleNamespace(batch_size=getattr(sampler, "batch_size", None))
        if not is_first:
            return
        for holder, give, take in ((queue.Queue, "put", "get"), (Future, "set_result", "result")):
            wrap(holder, give, "input", joins=self._saw_giving)
            fetch = (FETCH, self._begin_taking, self._end_fetch)
            timed = around(getattr(holder, take), "input", *fetch, busy=True)
            setattr(holder, take, around(timed, "input", 0, self._look, self._learn))

    def _saw_giving(self, args: Args) -> bool:
        if getattr(self._this_thread, "fetches", False):
            self._holders.add(args[0])
        return False

    def _look(self, args: Args, kwargs: Any) -> Token | None:
        if log.busy:
            return None
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals is wrap.__globals__:  # our own frames
            caller = caller.f_back
        token = (id(caller.f_code), caller.f_lasti), args[0]
        self._learn(token, None, None)
        self._this_thread.takes_batch = token[0] in self._lines
        return token

    def _learn(self, token: Token, result: Any, error: BaseException | None) -> None:
        """The line is remembered, as a new queue or future is waited for before it is filled."""
        if token[1] in self._holders:
            self._lines.add(token[0])

    def _begin_taking(self, args: Args, kwargs: Any) -> Token | None:
        takes_batch = not log.busy and self._this_thread.takes_batch
        return self._fetch_token(id(self), self._sampler) if takes_batch else None
