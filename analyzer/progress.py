"""Shows the progress of long work on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Quick work shows nothing.
_PROGRESS_AFTER_S = 2.0
_TERMINAL_EVERY_S = 0.25
_LOG_EVERY_S = 10.0

_under_way: list[threading.Event] = []  # only the innermost piece of work is shown


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Report long work on standard error. Call what this yields with the fraction done."""
    done = threading.Event()
    fraction = 0.0
    began = time.monotonic()
    terminal = sys.stderr.isatty()

    def advance(value: float) -> None:
        nonlocal fraction
        fraction = value

    def show() -> None:
        if done.wait(_PROGRESS_AFTER_S):
            return
        while not done.is_set():
            share = f"{fraction:.0%} after " if fraction else ""
            line = f"{label}: {share}{time.monotonic() - began:.0f} s"
            if _under_way[-1:] == [done]:
                sys.stderr.write(f"\r{line}\x1b[K" if terminal else f"{line}\n")
                sys.stderr.flush()
            done.wait(_TERMINAL_EVERY_S if terminal else _LOG_EVERY_S)
        if terminal:
            sys.stderr.write("\r\x1b[K")

    thread = threading.Thread(target=show, daemon=True)
    _under_way.append(done)
    thread.start()
    try:
        yield advance
    finally:
        done.set()
        thread.join()
        _under_way.remove(done)
