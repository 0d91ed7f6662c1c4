"""The recorder's one background thread. It samples, journals and seals."""

import dataclasses
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from traceml.errors import TraceMLError
from traceml.format.layout import Failure, Heartbeat, RankInfo
from traceml.recorder import forks, stacks
from traceml.recorder.context import Context
from traceml.recorder.environment import thread_settings
from traceml.recorder.inbox import Inbox
from traceml.recorder.placement import Placement
from traceml.recorder.position import Position, heartbeat
from traceml.recorder.rank_files import RankFiles
from traceml.recorder.warning import warn_once

# Half of the second that a kill may cost. The rest is for a busy host and a slow disk.
FLUSH_S = 0.5
# Stack samples are a twentieth of the time trained so far apart, within these bounds: some 45 in
# the first two seconds, and later four a second. Each gap is random, or it could match the steps.
_SAMPLE_GAPS_S = (0.025, 0.25)
_SAMPLE_GAP_SHARE = 0.05
# For this long each sample also reads the process's size, so that a short job can show a leak.
_EARLY_S = 10.0
# A heartbeat reuses a stack sample that is this recent.
_FRESH_STACK_NS = 2_000_000


class _Closing(Exception):
    """Abandons a merge, which the end of the job need not wait for."""


class Writer(Inbox):
    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None,
        source: str,
        position: Callable[[], Position] | None = None,
    ) -> None:
        super().__init__(self._note_training_thread, self._make_room)
        # Our thread must import nothing: that fails at exit, and a loader worker forked meanwhile
        # would inherit half a module. Processes that never record are spared pyarrow altogether.
        import_module("traceml.format.compaction")
        forks.install()
        self.source = source
        watch = source == "watch"
        self.thread_id = threading.main_thread().ident if watch else threading.get_ident()
        start = Position(None, None, time.perf_counter_ns(), (), 0, 0, 0)
        self._position = position or (lambda: start._replace(since_ns=time.perf_counter_ns()))
        self._samples_stacks = position is not None
        self._place = Placement(run_dir)
        self._context = Context(self.describe, watch=watch)
        self._random = random.Random()  # never the job's own generator
        self._pid = os.getpid()
        # Released to wake our thread. An Event is not safe in the job's signal handlers, and a
        # SimpleQueue can miss a timeout that runs out just as it begins to wait.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._waiting: deque[threading.Lock] = deque()
        self._closing = False
        self._failing = False
        self._where: tuple[Position, str | None, str | None] = start, None, None
        self._sampled_ns = start.since_ns
        self._training_since: float | None = None
        self._sample_at = self._flushed_at = self._progress_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="traceml-writer", daemon=True)
        with suppress(RuntimeError):  # the interpreter is shutting down; `close` does the work
            self._thread.start()

    @property
    def run_dir(self) -> Path | None:
        """Known once the rank is, which is after `flush` at the latest."""
        return self._place.files.run_dir if self._place.files else None

    def use_gpu(self, uuid: str) -> None:
        self._context.use_gpu(uuid)

    def add_collection(self, step: int, ns: int, location: str | None) -> None:
        """A stack sample for a garbage collection, which keeps our thread from taking one."""
        self._sampled_ns += ns
        self.add("stacks", (step, time.time_ns() // 1000, ns // 1000, "gc", location, location))

    def fail(self, failure: Failure) -> None:
        """The exception that ends this rank. After `finally: finish()`, it comes after `close`."""
        super().fail(failure)
        files = self._place.files
        if files and self._closing and self.flush():
            ended = dataclasses.replace(files.info, state="failed", failure=self.failure)
            self._guarded(files.save, ended)

    def flush(self, timeout: float = 5.0) -> bool:
        """Wait until everything added so far can be read. Returns whether it can."""
        if os.getpid() != self._pid:
            return False
        if self._closing or not self._thread.is_alive():
            return self._place.files is not None and not (self._thread.is_alive() or self._failing)
        done = threading.Lock()
        done.acquire()
        self._waiting.append(done)
        self._wake()
        return (
            self._wait(lambda seconds: done.acquire(timeout=seconds), timeout) and not self._failing
        )

    def close(self, timeout: float = 10.0) -> None:
        """Seal the rank, and give up on a folder that has not answered for `timeout` seconds."""
        if os.getpid() != self._pid or self._closing:
            return
        if not self.has_steps:
            self._note_training_thread()
        self._closing = True
        self._wake()

        def ended(seconds: float) -> bool:
            self._thread.join(seconds)
            return not self._thread.is_alive()

        if self._thread.ident is None:
            self._run()
        elif self._thread is not threading.current_thread():
            self._wait(ended, timeout)

    def _wake(self) -> None:
        with suppress(RuntimeError):  # it has been woken already
            self._asleep.release()

    def _wait(self, done: Callable[[float], bool], timeout: float) -> bool:
        asked_at = time.monotonic()
        while not done(min(timeout, FLUSH_S)):
            # A folder that hung long ago gets only a short wait. The job may have held the GIL.
            if time.monotonic() > max(asked_at + timeout / 3, self._progress_at + timeout):
                self._warn_of_silence()
                return False
        return True

    def _note_training_thread(self) -> None:
        self.describe(thread_settings())
        self._place.notice_group()

    def _make_room(self, dropping: bool) -> None:
        if os.getpid() == self._pid and not self._closing:
            if dropping:
                self._warn_of_silence()
            else:
                self._wake()

    def _warn_of_silence(self) -> None:
        warn_once(
            f"{self._place.destination} does not answer, so the trace will lack rows. "
            "Training goes on."
        )

    # Everything below runs on the writer's thread.

    def _run(self) -> None:
        self._guarded(self._sample_system)
        woken = True
        while not self._closing:
            now = self._progress_at = time.monotonic()
            if now >= self._sample_at:
                self._guarded(self._sample_stack)
                if now >= self._context.due:
                    self._guarded(self._sample_system)
            if woken or self._sample_at > self._flushed_at + FLUSH_S:
                self._serve(self._flush)
            if self._place.files:
                self._guarded(self._place.files.compact, self._keep_up)
            woken = self._asleep.acquire(timeout=max(0, self._sample_at - time.monotonic()))
        self._serve(self._finish)

    def _serve(self, flush: Callable[[], None]) -> None:
        """Flush, and let go of the threads that were waiting for that before it began."""
        waiting = len(self._waiting)
        self._failing = not self._guarded(flush)
        for _ in range(waiting):
            self._waiting.popleft().release()

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> bool:
        """The boundary between this thread and the job: whatever goes wrong costs one warning."""
        try:
            work(*arguments)
            return True
        except _Closing:
            pass
        except OSError as error:
            reason = error.strerror or error
            warn_once(
                f"cannot write to {self._place.destination} ({reason}), so the trace may lack "
                "rows. Training goes on. TRACEML_RUN_DIR chooses another folder."
            )
        except TraceMLError as error:
            warn_once(f"not recording: {error}. Training goes on.")
        except Exception as error:  # noqa: BLE001
            self.note(f"A part of the recorder failed ({error!r}), so this trace may lack rows.")
            warn_once(f"a part of the recorder failed ({error!r}). Training goes on.")
        return False

    def _sample_gap_s(self) -> float:
        shortest, longest = _SAMPLE_GAPS_S
        if self._training_since is None:
            gap_s = longest / 2
        else:
            gap_s = (time.monotonic() - self._training_since) * _SAMPLE_GAP_SHARE
        return min(longest, max(shortest, gap_s)) * self._random.uniform(0.25, 1.75)

    def _look(self) -> None:
        position, (last, *frames) = self._position(), self._where
        # Once `close` is called, the stack shows only that.
        fresh = position == last and time.perf_counter_ns() - self._sampled_ns < _FRESH_STACK_NS
        keeps = fresh or self._closing
        location, stack = frames if keeps else stacks.sample(self.thread_id, position.phase)
        self._where = position, location, stack

    def _sample_stack(self) -> None:
        self._sample_at = time.monotonic() + self._sample_gap_s()
        self._look()
        position, location, stack = self._where
        now_ns = time.perf_counter_ns()
        # If a slow disk held us up, the job has not been on this line all that time.
        most_ns = max(round(FLUSH_S * 1e9), now_ns - position.since_ns)
        us, self._sampled_ns = min(max(now_ns - self._sampled_ns, 0), most_ns) // 1000, now_ns
        if self._training_since is None and position.step:
            self._training_since = time.monotonic()
        if self._samples_stacks and stack and not self._closing:
            time_us = (now_ns + self._place.epoch_ns) // 1000
            self.add("stacks", (position.step, time_us, us, position.phase, location, stack))
        if time.monotonic() - (self._training_since or 0) < _EARLY_S:
            self._read_size()

    def _read_size(self) -> None:
        # By the time it closes, a job may have freed its memory.
        if (steps := self.rows["steps"]) and not (self._closing and self._context.has_size):
            self._context.read_size(steps[-1][0])

    def _sample_system(self) -> None:
        if row := self._context.sample(self.thread_id, self._where[0].step, self._flush_if_due):
            self.add("system", row)

    def _flush_if_due(self) -> None:
        """Called all through long work, which must not hold up samples or the journal."""
        now = self._progress_at = time.monotonic()
        if now >= self._sample_at:
            self._guarded(self._sample_stack)
        files = self._place.files
        if files and (self._waiting or self.is_crowded or now > self._flushed_at + FLUSH_S / 2):
            self._serve(lambda: self._write(files))

    def _keep_up(self) -> None:
        if self._closing:
            raise _Closing
        self._flush_if_due()

    def _flush(self) -> None:
        self._flushed_at = time.monotonic()
        place = self._place
        if place.has_moved():
            place.leave(self._end_rank)
        if place.files is None:
            place.open(self.source, now=self.has_steps or self._closing or bool(self._waiting))
            if place.files:
                place.files.append("environment", list(self.settings.items()))
                if place.files.info.rank == 0:  # a thousand ranks need not all ask
                    self._guarded(self._context.ask_git)
        if place.files and place.identity:
            identity = place.identity
            self.describe({"world_size": identity.world_size, "backend": identity.backend})
            self._write(place.files)

    def _write(self, files: RankFiles) -> None:
        self._flushed_at = time.monotonic()
        self._guarded(self._read_size)
        # With no system call between these two, the open step is the one after the last row.
        taken = self.take()
        beat = self._heartbeat(files)
        for rows, rss_bytes in self._context.by_size(taken.pop("steps", [])):
            files.append("steps", rows, rss_bytes)
        for kind, rows in taken.items():
            files.append(kind, rows)
        if (info := self._info(files)) != files.info:
            files.info = info
        files.write(beat)
        self._progress_at = time.monotonic()

    def _heartbeat(self, files: RankFiles) -> Heartbeat:
        self._guarded(self._look)
        return heartbeat(*self._where, self.dropped_rows + files.dropped_rows)

    def _info(self, files: RankFiles) -> RankInfo:
        notes = tuple(self.notes.values())
        return dataclasses.replace(
            files.info, source=self.source, notes=notes, failure=self.failure
        )

    def _finish(self) -> None:
        if self._context.wants_last_sample:
            self._guarded(self._sample_system)
        self._guarded(self._flush)
        self._guarded(self._context.close)
        files = self._place.files
        if files is None:
            return
        self._guarded(self._write, files)
        if self.source != "watch" and not self.failure and self._place.is_bystander():
            self._place.leave(self._end_rank)
        else:
            self._end_rank(files)

    def _end_rank(self, files: RankFiles) -> None:
        def made_progress() -> None:
            self._progress_at = time.monotonic()

        info = dataclasses.replace(
            self._info(files),
            state="failed" if self.failure else "completed",
            end_us=time.time_ns() // 1000,
            dropped_rows=self.dropped_rows,
            heartbeat=self._heartbeat(files),
        )
        files.finish(info, made_progress)
