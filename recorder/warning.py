"""The one line that the recorder may print into a job's output."""

import os
from contextlib import suppress

_warned: set[int] = set()


def warn_once(text: str) -> None:
    if os.getpid() not in _warned:
        _warned.add(os.getpid())
        # Not through sys.stderr, whose lock a forked loader worker could inherit from our thread.
        with suppress(OSError):
            os.write(2, f"traceml: {text}\n".encode(errors="replace"))
