"""Keeps a few lines at the bottom of a terminal that another process is writing to.

The rows above become a scroll region, so the job's output scrolls there as if the terminal were
shorter. Each change is one write that leaves the cursor where the job had it, mid-line or not.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any, TextIO

import psutil

# Gives the lines for a width and a greatest height.
Content = Callable[[int, int], list[str]]

_SAVE, _RESTORE = "\x1b7", "\x1b8"
_DOWN = "\x1bD"  # scrolls at the bottom like a newline, but keeps the column
_WHOLE_SCREEN = "\x1b[r"
_ERASE_BELOW, _ERASE_LINE = "\x1b[J", "\x1b[2K"
# A smaller terminal is left to the job.
_LEAST_COLUMNS, _LEAST_ROWS = 30, 8
# We poll, because no signal announces `fg`, and a resize is signalled only to the foreground job.
_CHECK_EVERY_S = 0.5
# A terminal that is paused with Ctrl-S blocks its writers, and must not hold up our exit.
_PATIENCE_S = 2.0


def can_hold_footer(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb" and hasattr(signal, "SIGWINCH")


@contextmanager
def footer(stream: TextIO) -> Iterator[Callable[[Content], None]]:
    """Yields a function that replaces the footer's content. Any thread may call it."""
    stream.flush()
    screen = _Screen(stream)
    # Takes new content, True to redraw, or None to stop. Its `put` is safe in a signal handler.
    news: SimpleQueue[Content | bool | None] = SimpleQueue()

    def paint() -> None:
        content: Content | None = None
        while True:
            try:
                item = news.get(timeout=_CHECK_EVERY_S)
            except Empty:
                item = False
            if item is None:
                return screen.clear()
            if callable(item):
                content = item
            if content is not None:
                screen.draw(content, changed=bool(item))

    def on_resize(number: int, frame: FrameType | None) -> None:
        screen.resized = True
        news.put(True)
        if callable(before := previous[number]):
            before(number, frame)

    def on_suspend(number: int, frame: FrameType | None) -> None:
        with screen.lock:
            screen.clear()
            signal.signal(number, previous[number])
            signal.raise_signal(number)
            signal.signal(number, on_suspend)

    previous: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number, handler in ((signal.SIGWINCH, on_resize), (signal.SIGTSTP, on_suspend)):
            previous[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, handler)
    painter = threading.Thread(target=paint, daemon=True)
    painter.start()
    try:
        yield news.put
    finally:
        news.put(None)
        painter.join(_PATIENCE_S)
        for restored, before in previous.items():
            signal.signal(restored, before)


class _Screen:
    def __init__(self, stream: TextIO) -> None:
        self.lock = threading.RLock()
        self.resized = False
        self._fd = stream.fileno()
        self._encoding = stream.encoding or "ascii"
        self._size = os.terminal_size((0, 0))
        self._height = 0  # rows that are ours

    def draw(self, content: Content, *, changed: bool) -> None:
        # OSError: the terminal has gone, as when an SSH connection drops.
        with self.lock, suppress(OSError):
            size = os.get_terminal_size(self._fd)
            if not changed and self._height and size == self._size:
                return
            if size.columns < _LEAST_COLUMNS or size.lines < _LEAST_ROWS or not self._foreground():
                self.clear()
                return
            # The blank row takes the job's next line if that comes before we hear of a resize.
            lines = ["", *content(size.columns - 1, size.lines // 2 - 1)]
            if os.get_terminal_size(self._fd) != size:
                return  # these lines are for the old size, and the next check draws anew
            text = ""
            if self.resized or size != self._size or len(lines) > self._height:
                text = self._release(size) + _DOWN * len(lines) + f"\x1b[{len(lines)}A"
                self._size, self._height = size, len(lines)
            top = size.lines - self._height
            text += f"{_SAVE}\x1b[1;{top}r"
            for row, line in enumerate([""] * (self._height - len(lines)) + lines, top + 1):
                text += f"\x1b[{row};1H{_ERASE_LINE}{line}"
            self._write(text + _RESTORE)

    def clear(self) -> None:
        with self.lock, suppress(OSError):
            self._write(self._release(os.get_terminal_size(self._fd)))

    def _release(self, size: os.terminal_size) -> str:
        """What gives our rows back, empty."""
        height, moved = self._height, self.resized or size != self._size
        self._height, self.resized = 0, False
        if not height:
            return ""
        if not moved:
            first = size.lines - height + 1
            return f"{_SAVE}{_WHOLE_SCREEN}\x1b[{first};1H{_ERASE_BELOW}{_RESTORE}"
        # After a resize we know only that what is left of our rows is below the cursor.
        return f"{_SAVE}{_WHOLE_SCREEN}{_RESTORE}{_DOWN}{_SAVE}\r{_ERASE_BELOW}{_RESTORE}\x1b[A"

    def _foreground(self) -> bool:
        try:
            leader = os.tcgetpgrp(self._fd)
        except OSError:
            return True  # not our controlling terminal, so no shell competes for it
        if leader == os.getpgrp():
            return True
        try:
            return psutil.Process(leader).ppid() == os.getpid()
        except psutil.Error:
            return False

    def _write(self, text: str) -> None:
        data = text.encode(self._encoding, "replace")
        while data:
            data = data[os.write(self._fd, data) :]
