"""What the recorder does with its own errors: one line in the job's output, and training on."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

# Each mistake in the use of our functions is pointed out once, up to this many.
MAX_ADVICE = 8

_warned: set[int] = set()
_advised: set[str] = set()


def warn_once(text: str) -> None:
    """Print the first warning of this process, and no other."""
    if os.getpid() not in _warned:
        _warned.add(os.getpid())
        # Not through sys.stderr, whose lock a forked loader worker could inherit from our thread.
        with suppress(OSError):
            os.write(2, f"traceml: {text}\n".encode(errors="replace"))


def advise(text: str) -> None:
    """Point out a mistake. It is no Python warning, which the job may have made an error."""
    if text not in _advised and len(_advised) < MAX_ADVICE:
        _advised.add(text)
        with suppress(OSError, ValueError):
            print(f"traceml: {text}", file=sys.stderr)


def swallow(bug: Exception, consequence: str) -> str:
    """Keep an error of ours from the job. Returns a sentence for the report's notes.

    Every broad `except` of the recorder ends here, so that the tests can fail on each: they name a
    file for the tracebacks in `_TRACEML_ERROR_LOG`.
    """
    pass_on_if_the_jobs(bug)
    if path := os.environ.get("_TRACEML_ERROR_LOG"):
        with suppress(OSError), open(path, "a", encoding="utf-8") as file:
            traceback.print_exception(bug, file=file)
    sentence = f"{consequence}, after an error in TraceML: {bug!r}."
    warn_once(f"{sentence} Training goes on.")
    return sentence


def pass_on_if_the_jobs(error: Exception) -> None:
    """Raise it again if the job's own signal handler raised it, which can happen in any code."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions: list[Any] = [
        getattr(handler, "func", handler) for handler in handlers if callable(handler)
    ]
    codes = {getattr(f, "__code__", None) or getattr(f.__call__, "__code__", 0) for f in functions}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
