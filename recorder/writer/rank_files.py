"""One rank's journals and its JSON file. For the writer's thread only."""

import dataclasses
import errno
import json
import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from traceml.format import liveness
from traceml.format.journal import encode_heartbeat, encode_rows
from traceml.format.layout import JOURNAL_DIR, Heartbeat, RankInfo, Span, write_info
from traceml.recorder.switches import CAN_RECORD

if CAN_RECORD:
    import fcntl

# About 15,000 steps, which is what a seal holds in memory. It also bounds what waits for a disk.
JOURNAL_BYTES = 2**20
# How often to see whether a journal can be sealed, while there are several.
SEAL_EVERY_S = 30.0
_FRAME_ROWS = 1024
# Far above the numbers that a job's next files get.
_HIGH_DESCRIPTOR = 200
# O_NONBLOCK does nothing to a file, so jobs do not use it there, and it marks a descriptor as ours.
_FLAGS = os.O_WRONLY | getattr(os, "O_NONBLOCK", 0)


@contextmanager
def _opened(path: Path, *, create: bool) -> Iterator[int]:
    """A descriptor that is surely this file's, even if the job closes others than its own."""
    low = os.open(path, _FLAGS | (os.O_CREAT if create else 0), 0o666)
    try:
        high = fcntl.fcntl(
            low, fcntl.F_DUPFD_CLOEXEC, min(_HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") // 2)
        )
    except OSError as error:
        if error.errno != errno.EBADF:
            os.close(low)
        raise
    try:
        if fcntl.fcntl(high, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_NONBLOCK) != _FLAGS:
            raise OSError("the job closed a descriptor of ours")
        os.close(low)
        yield high
    finally:
        os.close(high)


class _Journal:
    """Frames that the disk refuses wait here, and go on from the very byte where it stopped."""

    def __init__(self, run_dir: Path, span: Span) -> None:
        self.span = span
        self.path = run_dir / JOURNAL_DIR / span.journal_name
        self.size = 0  # on disk
        self.waiting = bytearray()
        self.steps = range(0)
        self._marks: deque[tuple[int, str, int]] = deque()  # end, kind and rows of waiting frames
        self._refused = False

    @property
    def is_backed_up(self) -> bool:
        return self._refused and len(self.waiting) > JOURNAL_BYTES

    def append(self, frames: bytes, kind: str = "heartbeat", rows: int = 0) -> None:
        self.waiting += frames
        if rows:
            self._marks.append((self.size + len(self.waiting), kind, rows))

    def unwritten_rows(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for end, kind, rows in self._marks:
            if end > self.size:
                counts[kind] += rows
        return counts

    def write(self) -> None:
        if not self.waiting:
            return
        self._refused = True
        with _opened(self.path, create=not self.size) as file:
            while self.waiting:
                written = os.pwrite(file, self.waiting, self.size)
                self.size += written
                del self.waiting[:written]
        self._marks.clear()
        self._refused = False


class RankFiles:
    def __init__(self, run_dir: Path, info: RankInfo, epoch_ns: int) -> None:
        self.run_dir = run_dir
        self.info = info
        self.rows: Counter[str] = Counter()  # by table
        self.dropped_rows = 0
        self._epoch_ns = epoch_ns
        self._saved: RankInfo | None = None
        self._journals = [_Journal(run_dir, Span(info.attempt, info.rank, 0, 0))]
        self._last_step = -1
        self._heartbeat: Heartbeat | None = None
        self._early_device_rows: list[Any] = []
        self._seal_at = 0.0

    @property
    def step_rows(self) -> int:
        return self.rows["steps"]

    @property
    def key(self) -> liveness.Key:
        return self.info.attempt, self.info.rank

    def append(self, kind: str, rows: Sequence[Any], rss_bytes: int | None = None) -> None:
        if kind == "device":
            self._append_device(rows)
            return
        context = (self._epoch_ns, rss_bytes) if kind == "steps" else ()
        for start in range(0, len(rows), _FRAME_ROWS):
            part = rows[start : start + _FRAME_ROWS]
            journal = self._current()
            # There are few settings, and each is sent only once.
            if journal.is_backed_up and kind != "environment":
                self.dropped_rows += len(part)
                continue
            frames, unfit = encode_rows(kind, part, *context)
            journal.append(frames, kind, len(part) - unfit)
            self.dropped_rows += unfit
            self.rows[kind] += len(part) - unfit
            if kind == "steps":
                self._last_step = part[-1][0]
                first = journal.steps.start if journal.steps else part[0][0]
                journal.steps = range(first, self._last_step + 1)
        if kind == "steps" and self._early_device_rows:
            self._append_device([])

    def _append_device(self, rows: Sequence[Any]) -> None:
        """Each row goes to the journal that holds its step, where the two are joined."""
        rows = [*self._early_device_rows, *rows]
        self._early_device_rows = [row for row in rows if row[0] > self._last_step][-_FRAME_ROWS:]
        for journal in self._journals:
            own = [row for row in rows if row[0] in journal.steps]
            if own and not journal.is_backed_up:
                journal.append(encode_rows("device", own)[0])

    def _current(self) -> _Journal:
        journal = self._journals[-1]
        if journal.size + len(journal.waiting) >= JOURNAL_BYTES:
            with suppress(OSError):  # `write` will meet it again, and report it
                self._write_all()
                self._begin_journal()
        return self._journals[-1]

    def _begin_journal(self) -> None:
        """The last stays open for the device's times of its steps. Older ones may be sealed."""
        last = self._journals[-1]
        number = last.span.last + 1
        self._journals = [
            last,
            _Journal(self.run_dir, last.span._replace(first=number, last=number)),
        ]

    def write(self, heartbeat: Heartbeat | None) -> None:
        """Put everything that was appended on disk."""
        self._heartbeat = heartbeat or self._heartbeat
        current = self._current()
        if heartbeat and not current.is_backed_up:
            current.append(encode_heartbeat(heartbeat))
        self._write_all()
        if self._saved is not self.info:
            write_info(self.run_dir, self.info)
            self._saved = self.info

    def _write_all(self) -> None:
        *older, current = self._journals
        for journal in older:
            try:
                journal.write()
            except FileNotFoundError:  # it has been sealed, and these device times come too late
                self._journals = [current]
        try:
            current.write()
        except FileNotFoundError:
            if not current.size:
                raise
            # After a silence, a `traceml seal` that cannot see this process may take it for dead.
            self._begin_journal()
            del self._journals[0]
            self._journals[0].waiting, self._journals[0].steps = current.waiting, current.steps
            self._saved = None
            self._journals[0].write()

    def is_time_to_seal(self) -> bool:
        if not self._journals[-1].span.first or time.monotonic() < self._seal_at:
            return False
        self._seal_at = time.monotonic() + SEAL_EVERY_S
        return True

    def finish(self, info: RankInfo) -> None:
        """Record how the rank ended, and what the disk did not take."""
        for journal in self._journals:
            lost = journal.unwritten_rows()
            self.rows -= lost
            self.dropped_rows += lost.total()
        self.save(
            dataclasses.replace(
                info,
                step_rows=self.step_rows,
                tables=tuple(sorted(+self.rows)),
                dropped_rows=info.dropped_rows + self.dropped_rows,
                heartbeat=self._heartbeat,
            )
        )

    def save(self, info: RankInfo) -> None:
        self.info = info
        try:
            write_info(self.run_dir, info)
        except OSError:
            # A full disk has no room for a new file, but the old one's block has some to spare.
            brief = dataclasses.asdict(dataclasses.replace(info, heartbeat=None))
            with (self.run_dir / info.path).open("r+") as file:
                file.write(json.dumps(brief).ljust(os.fstat(file.fileno()).st_size))
            raise

    def remove(self) -> bool:
        """Take back a rank that has recorded next to nothing. Returns whether that was so."""
        journal = self._journals[0]
        if self.step_rows or self._journals[-1].span.first:
            return False
        journal.path.unlink(missing_ok=True)
        (self.run_dir / self.info.path).unlink(missing_ok=True)
        return True
