"""Whether to record at all. The launcher asks too, so this imports no torch."""

import os
import signal
from importlib.util import find_spec

from traceml.recorder.errors import warn_once

# The recorder needs POSIX's signal masks, descriptors and process accounting.
CAN_RECORD = (
    hasattr(os, "register_at_fork")
    and hasattr(signal, "pthread_sigmask")
    and all(map(find_spec, ("fcntl", "resource")))
)


def is_disabled() -> bool:
    if os.environ.get("TRACEML_DISABLED", "").lower() not in ("", "0", "false", "no", "off"):
        return True
    if not CAN_RECORD:
        warn_once("recording is off, as it needs Linux or macOS (WSL will do). Training goes on.")
    return not CAN_RECORD
