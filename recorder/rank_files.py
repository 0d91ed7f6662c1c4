"""One rank's files, from its first journal to its last segment. For the writer's thread only."""

import dataclasses
import json
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from traceml.format import liveness
from traceml.format.journal import JournalReader, encode_heartbeat, encode_rows
from traceml.format.layout import JOURNAL_DIR, Heartbeat, RankInfo, Span, write_info
from traceml.recorder import forks

# About 15,000 steps, which is what a seal holds in memory. It also bounds what waits for a disk.
JOURNAL_BYTES = 2**20
# Segments are merged at every so many journals. A week at 2,000 steps a second is 100,000
# journals, and so at most about 50 files in a table.
TIERS = (4096, 512, 64, 8)
# A full journal waits this long for the device's times of its last steps.
DEVICE_WAIT_S = 600.0
_RETRY_S = 30.0
_FRAME_ROWS = 1024


class _Journal:
    """Frames that the disk refuses wait here, and go on from the very byte where it stopped."""

    def __init__(self, run_dir: Path, span: Span) -> None:
        self.span = span
        self.path = run_dir / JOURNAL_DIR / span.journal_name
        self.size = 0  # on disk
        self.waiting = bytearray()
        self.steps = range(0)
        self.full_since = 0.0
        self.sealed: list[str] = []  # tables
        self._marks: deque[tuple[int, str, int]] = deque()  # end, kind and rows of waiting frames
        self._file: int | None = None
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
            if end > self.size and kind not in self.sealed:
                counts[kind] += rows
        return counts

    def write(self) -> None:
        if not self.waiting:
            return
        self._refused = True
        if self._file is None:
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            while self.waiting:
                written = os.pwrite(self._file, self.waiting, self.size)
                self.size += written
                del self.waiting[:written]
            # NFS keeps writes to itself until a descriptor is closed.
            os.close(os.dup(self._file))
        except OSError:
            self.close()
            raise
        self._marks.clear()
        self._refused = False

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                os.close(file)


class RankFiles:
    def __init__(self, run_dir: Path, info: RankInfo, epoch_ns: int) -> None:
        self.run_dir = run_dir
        self.info = info
        self.step_rows = 0
        self.dropped_rows = 0
        self._epoch_ns = epoch_ns
        self._saved: RankInfo | None = None
        self._journals = [_Journal(run_dir, Span(info.attempt, info.rank, 0, 0))]  # oldest first
        self._segments: defaultdict[str, list[Span]] = defaultdict(list)
        self._last_step = -1
        self._device_step: int | None = None  # the last one that the device has reported on
        self._early_device_rows: list[Any] = []
        self._written_at = time.time()
        self._retry_at = 0.0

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
            if kind == "steps":
                self.step_rows += len(part) - unfit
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
                timed = [row[0] for row in own if row[1] is not None]
                self._device_step = max([self._device_step or 0, *timed])

    def _current(self) -> _Journal:
        journal = self._journals[-1]
        if journal.size + len(journal.waiting) >= JOURNAL_BYTES:
            with suppress(OSError):  # `write` will meet it again, and report it
                journal.write()
                self._begin_journal()
        return self._journals[-1]

    def _begin_journal(self) -> None:
        last = self._journals[-1]
        last.close()
        last.full_since = time.monotonic()
        number = last.span.last + 1
        self._journals.append(_Journal(self.run_dir, last.span._replace(first=number, last=number)))

    def write(self, heartbeat: Heartbeat) -> None:
        """Put everything that was appended on disk."""
        if time.time() - self._written_at > liveness.GROWTH_WAIT_S:
            self._recover_from_seal()
        self._written_at = time.time()
        current = self._current()
        if not current.is_backed_up:
            current.append(encode_heartbeat(heartbeat))
        for journal in self._journals:
            journal.write()
            if journal is not current:
                journal.close()
        if self._saved is not self.info:
            write_info(self.run_dir, self.info)
            self._saved = self.info

    def _recover_from_seal(self) -> None:
        """After a silence, a `traceml seal` that cannot see this process may take it for dead."""
        current = self._journals[-1]
        if current.size and not current.path.exists():
            self._begin_journal()
            self._journals = self._journals[-1:]
            self._journals[0].waiting, self._journals[0].steps = current.waiting, current.steps
            self._segments.clear()  # a merge must not span what we did not seal
            self._saved = None

    def compact(self, pause: Callable[[], None]) -> None:
        """Seal the oldest journal if it is due, and merge segments if they are."""
        if len(self._journals) == 1 or time.monotonic() < self._retry_at:
            return
        journal = self._journals[0]
        if (
            self._device_step is not None
            and self._device_step < journal.steps.stop - 1
            and len(self._journals) == 2
            and time.monotonic() - journal.full_since < DEVICE_WAIT_S
        ):
            return
        self._retry_at = time.monotonic() + _RETRY_S
        with forks.held_off(pause) as pause:
            self._seal_oldest(pause)
            self._merge(journal.span.last + 1, pause)
        self._retry_at = 0.0

    def _seal_oldest(self, pause: Callable[[], None]) -> None:
        from traceml.format import compaction

        journal = self._journals[0]
        journal.steps = range(0)  # device rows are too late from here on
        if journal.size:
            reader = compaction.read_journal(self.run_dir, journal.span, pause)
        else:
            reader = JournalReader(journal.span)
        reader.feed(bytes(journal.waiting))
        compaction.write_segments(self.run_dir, reader, journal.sealed, pause, forks.fsync)
        for table in journal.sealed:
            self._segments[table].append(journal.span)
        journal.close()
        del self._journals[0]
        if self._journals:
            journal.path.unlink(missing_ok=True)

    def _merge(self, sealed: int, pause: Callable[[], None]) -> None:
        from traceml.format import compaction

        tier = next((tier for tier in TIERS if sealed % tier == 0), 0)
        for table, spans in self._segments.items():
            parts = [span for span in spans if span.first >= sealed - tier]
            if len(parts) > 1 and table != "environment":
                spans[-len(parts) :] = [
                    compaction.merge(self.run_dir, table, parts, pause, forks.fsync)
                ]

    def finish(self, info: RankInfo, pause: Callable[[], None]) -> None:
        """Seal what is left, and record how the rank ended even if that fails."""
        last = self._journals[-1]
        try:
            with forks.held_off(pause) as pause:
                while self._journals:
                    self._seal_oldest(pause)
        finally:
            for journal in self._journals:
                journal.close()
                lost = journal.unwritten_rows()
                self.step_rows -= lost["steps"]
                self.dropped_rows += lost.total()
            dropped_rows = info.dropped_rows + self.dropped_rows
            self.save(
                dataclasses.replace(info, step_rows=self.step_rows, dropped_rows=dropped_rows)
            )
        # Until now it held the only heartbeat.
        last.path.unlink(missing_ok=True)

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
        journal.close()
        journal.path.unlink(missing_ok=True)
        (self.run_dir / self.info.path).unlink(missing_ok=True)
        return True
