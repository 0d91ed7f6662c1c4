"""Threads that the job does not meet: `threading` does not list them, and they take no signal."""

import _thread
import signal
import threading
from collections.abc import Callable
from contextlib import suppress


class HiddenThread:
    """Its code must not call `threading.current_thread()`, which would put it on the list."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.ident: int | None = None
        self._work = work
        self._running = _thread.allocate_lock()
        # Released to wake it. An Event is not safe in the job's signal handlers.
        self._asleep = _thread.allocate_lock()
        self._asleep.acquire()

    def start(self) -> None:
        """`ident` stays None if no thread can start, as when the interpreter is shutting down."""
        self._running.acquire()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it inherits this
            self.ident = _thread.start_new_thread(self._run, ())
        except RuntimeError:
            self._running.release()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _run(self) -> None:
        try:
            self._work()
        finally:
            self._leave_the_list()
            self._running.release()

    def _leave_the_list(self) -> None:
        """A collection may run the job's finalizers here, and one that logs puts it on the list."""
        getattr(threading, "_active", {}).pop(_thread.get_ident(), None)

    @property
    def is_alive(self) -> bool:
        return self._running.locked()

    def sleep(self, seconds: float) -> None:
        self._leave_the_list()
        self._asleep.acquire(timeout=max(0, seconds))

    def wake(self) -> None:
        with suppress(RuntimeError):  # it has been woken already
            self._asleep.release()

    def join(self, seconds: float) -> bool:
        """Returns whether it has ended."""
        ended = self._running.acquire(timeout=seconds)
        if ended:
            self._running.release()
        return ended
