"""`traceml.live`: a notebook output that follows the training in a cell.

The cell may fork loader workers at any moment. So our threads import nothing, or a worker could
inherit half a module, and wait for ever on its lock.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from traceml.analyzer.live.feed import Update, feed
from traceml.analyzer.live.panel import coverage, log_line
from traceml.analyzer.report.html import summary_html
from traceml.errors import missing_extra
from traceml.recorder import interlock
from traceml.recorder.switches import is_disabled

_CHECK_EVERY_S = 0.25

# Set to end the display that is being refreshed. Each has a process behind it, and one is enough.
_ended = threading.Event()


def live(run_dir: str | os.PathLike[str] | None = None) -> None:
    """Show the recent steps of a run in this cell's output, and keep them fresh.

    Call it before the training loop. It follows this kernel's recording, or the next one to start,
    until that is finished or the cell that trained has ended. Given `run_dir`, it follows that run
    until it ends. The analysis happens in another process.
    """
    global _ended
    try:
        from IPython import get_ipython
        from IPython.display import display
    except ImportError as error:
        raise missing_extra("IPython", "notebook") from error

    if not hasattr(shell := get_ipython(), "kernel"):
        # No error, because a notebook that was turned into a script must still train.
        print("traceml: live() needs a notebook. In a terminal, use traceml run.", file=sys.stderr)
        return
    idle = threading.Event()
    hooks = {}
    if run_dir is None:
        from traceml.recorder import process

        if is_disabled():
            return
        locate = _recording_folder(process.current)
        hooks = {"pre_run_cell": lambda _: idle.clear(), "post_run_cell": lambda _: idle.set()}
    else:
        locate = partial(os.fspath, run_dir)
    for module in ("jinja2", "encodings.unicode_escape"):  # the first page would load these
        import_module(module)
    _ended.set()
    _ended = ended = threading.Event()
    waiting = "TraceML is waiting for the first steps of a recording."
    output = display({"text/plain": waiting}, raw=True, display_id=True)

    def show(bundle: dict[str, str]) -> None:
        output.update(bundle, raw=True)

    def refresh() -> None:
        try:
            _refresh(locate, show, idle, ended)
        except OSError as error:
            show({"text/plain": f"TraceML has no live view: {error}. Recording goes on."})
        finally:
            for event, hook in hooks.items():
                shell.events.unregister(event, hook)

    for event, hook in hooks.items():
        shell.events.register(event, hook)
    threading.Thread(target=refresh, name="traceml-live", daemon=True).start()


def _recording_folder(current: Callable[[], Any]) -> Callable[[], str | None]:
    """Gives the folder of the first recording seen, which is known only once that has begun."""
    recording = current()

    def locate() -> str | None:
        nonlocal recording
        recording = recording or current()
        return str(recording.run_dir) if recording and recording.run_dir else None

    return locate


def _refresh(
    locate: Callable[[], str | None],
    show: Callable[[dict[str, str]], None],
    idle: threading.Event,
    ended: threading.Event,
) -> None:
    trained = False

    def on_update(update: Update) -> None:
        nonlocal trained
        if (summary := update.summary) is None:
            show({"text/plain": log_line(update)})
            return
        trained = trained or update.newest_step is not None
        # A kernel that waits for its next cell makes no progress either, and that is no hang.
        if not ended.is_set() and not (idle.is_set() and summary.verdict.status == "HANG"):
            html = summary_html(summary, remark=coverage(update))
            show({"text/plain": log_line(update), "text/html": html})
        if summary.run.state != "running" or (trained and idle.is_set()):
            ended.set()

    while (path := locate()) is None:
        if ended.wait(_CHECK_EVERY_S):
            return
    with ExitStack() as stack:
        # A worker forked just now would keep the pipe open that tells us our child has started.
        with interlock.held_off():
            stack.enter_context(feed(path, on_update))
        ended.wait()
