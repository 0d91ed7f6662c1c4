"""Describes the job's exceptions, and keeps none of them: a traceback holds on to tensors."""

import signal
import traceback
from typing import TYPE_CHECKING, Any

from traceml.format.layout import Failure
from traceml.recorder.oom import layer_of
from traceml.recorder.stacks import locate_traceback

if TYPE_CHECKING:
    from traceml.recorder.deep import Deep

MAX_MESSAGE_CHARACTERS = 2_000
# CUDA and MPS; the CPU allocator, which raises a plain RuntimeError; cuBLAS and cuDNN.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")


def identify(error: BaseException) -> tuple[int, int]:
    """Enough to know an exception again as it travels outwards."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return id(error), id(entry)


def describe(
    error: BaseException, step: int | None, phase: str | None, deep: "Deep | None"
) -> Failure:
    kind = type(error).__name__
    try:
        message = str(error)[:MAX_MESSAGE_CHARACTERS]
    except Exception:  # noqa: BLE001 - the user's own __str__
        message = ""
    out_of_memory = (
        isinstance(error, MemoryError)
        or kind == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and any(text in message for text in _OUT_OF_MEMORY))
    )
    location = locate_traceback(error.__traceback__)
    return Failure(kind, message, step, phase, location, layer_of(error, deep), out_of_memory)


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether the job's own handler raised it. That can happen while any code runs, even ours."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions: list[Any] = [
        getattr(handler, "func", handler) for handler in handlers if callable(handler)
    ]
    codes = {getattr(f, "__code__", None) or getattr(f.__call__, "__code__", 0) for f in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
