"""Live views in a terminal: below a job's own output, or of a run that is recorded elsewhere."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TextIO

from traceml.analyzer.live.feed import Update, feed, updates
from traceml.analyzer.live.footer import can_hold_footer, footer
from traceml.analyzer.live.panel import log_line, panel_lines
from traceml.analyzer.report.terminal import takes_unicode, wants_colour
from traceml.errors import TraceMLError

if TYPE_CHECKING:
    from traceml.analyzer.thresholds import Thresholds

# A job that was started a moment ago has no folder yet, and a network folder can drop out.
_UNREADABLE_FOR_S = 10.0


@contextmanager
def panel(run_dir: str | os.PathLike[str]) -> Iterator[None]:
    """Show the run below whatever is printed during the block. A pipe or a file gets nothing."""
    with ExitStack() as stack:
        if can_hold_footer(sys.stdout):
            show = stack.enter_context(_display(sys.stdout))
            show(Update())
            try:
                stack.enter_context(feed(os.fspath(run_dir), show))
            except OSError as error:
                show(Update(problem=f"No live view: {error}. Recording goes on."))
        yield


def follow(
    path: str | os.PathLike[str],
    *,
    thresholds: "Thresholds | None" = None,
    stream: TextIO | None = None,
) -> None:
    """Show the run until it ends or the user presses Ctrl-C."""
    # SIGTERM is treated as Ctrl-C, so that the terminal gets its bottom rows back.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    readable_at = time.monotonic()
    try:
        with _display(stream or sys.stdout) as show, suppress(KeyboardInterrupt):
            for update in updates(os.fspath(path), thresholds):
                if update.summary is not None:
                    readable_at = time.monotonic()
                    if update.summary.run.state != "running":
                        return
                elif time.monotonic() - readable_at > _UNREADABLE_FOR_S:
                    raise TraceMLError(update.problem)
                show(update)
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _display(stream: TextIO) -> Iterator[Callable[[Update], None]]:
    if can_hold_footer(stream):
        lines = partial(panel_lines, colour=wants_colour(stream), unicode=takes_unicode(stream))
        with footer(stream) as replace:
            yield lambda update: replace(partial(lines, update))
        return
    last = None

    def log(update: Update) -> None:
        nonlocal last
        if (line := log_line(update)) != last:
            print(last := line, file=stream if update.summary else sys.stderr, flush=True)

    yield log
