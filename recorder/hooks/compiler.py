"""Logs the time that torch.compile takes, and why it compiles a function again."""

import functools
from time import perf_counter_ns as clock
from typing import Any

from traceml.recorder.events import COMPILE, log
from traceml.recorder.hooks.imports import when_imported
from traceml.recorder.hooks.wrapping import Args, Token, on_autograds_thread, wrap


def _log_now(kind: int, args: Args, kwargs: Any) -> None:
    log.add((kind, None, clock()))


def _hook_callbacks(module: Any) -> None:
    # The handler's own list of callbacks is emptied by torch.compiler.reset().
    for method, kind in (("run_start_callbacks", COMPILE), ("run_end_callbacks", -COMPILE)):
        begin = functools.partial(_log_now, kind)
        wrap(module.callback_handler, method, "compile", 0, begin, joins=on_autograds_thread)


def _begin_reasons(args: Args, kwargs: Any) -> Token:
    return (getattr(getattr(args[1], "f_code", None), "co_name", "") if len(args) > 1 else "",)


def _end_reasons(token: Token, reasons: Any, error: BaseException | None) -> None:
    reason = str(reasons[0]).partition("\n")[0] if reasons else "the reason is not known"
    log.owner.note_event("recompile", "compile", f"{token[0]}: {reason}")


def _hook_reasons(module: Any) -> None:
    for ending in ("reason", "reasons"):  # older versions have the first
        name = f"get_and_maybe_log_recompilation_{ending}"
        wrap(module, name, "compile", 0, _begin_reasons, _end_reasons, joins=on_autograds_thread)


@functools.cache
def hook_compiler() -> None:
    when_imported("torch._dynamo.callback", _hook_callbacks)
    when_imported("torch._dynamo.convert_frame", _hook_reasons)
