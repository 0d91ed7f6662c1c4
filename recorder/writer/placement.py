"""Decides when a process becomes a rank, and where its files go."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from traceml.errors import TraceMLError
from traceml.format.layout import RANKS_DIR, RankInfo
from traceml.format.liveness import process_start_us, read_info
from traceml.recorder.samplers.environment import script_path
from traceml.recorder.threads import HiddenThread
from traceml.recorder.writer import attempts
from traceml.recorder.writer.identity import Identity, identify, process_group
from traceml.recorder.writer.rank_files import RankFiles

# How long a process that has made no step waits for init_process_group to give it a rank.
GROUP_WAIT_S = 10.0
# A hung folder holds up a crashing process for this long.
_LOOK_S = 5.0

_recorded_before: set[int] = set()


class Placement:
    def __init__(self, run_dir: str | os.PathLike[str] | None) -> None:
        self._given = os.fspath(run_dir or os.environ.get("TRACEML_RUN_DIR", ""))
        # The job may change its directory before its rank is known.
        self._folder = Path(os.path.abspath(os.path.expanduser(self._given)))
        self._run_dir = self._folder if self._given else None
        self._launch = os.environ.get("_TRACEML_LAUNCH")
        self._start_us = _start_us()
        self._group: Identity | None = None
        self._waiting_since: float | None = None
        self._release: Callable[[], None] = lambda: None
        self.epoch_ns = time.time_ns() - time.perf_counter_ns()
        self.identity: Identity | None = None
        self.files: RankFiles | None = None

    @property
    def destination(self) -> Path:
        return self._run_dir or self._folder / attempts.RUNS_FOLDER

    def notice_group(self) -> None:
        """Remember the rank from torch.distributed, which forgets it at destroy_process_group."""
        if self._group is None and process_group():
            identity = identify()
            self._group = identity if identity.backend else None

    def has_moved(self) -> bool:
        """Whether the process has turned out to be another rank than its files say."""
        self.notice_group()
        if self.files is None or self.identity is None:
            return False
        if self._group:
            if (self._group.rank, self._group.world_size) == (
                self.identity.rank,
                self.identity.world_size,
            ):
                self.identity = self._group
            return self.identity is not self._group
        # Lightning's first process is alone until it starts the others.
        alone = self.identity.job is None and not self.identity.awaits_group
        return alone and not self.files.step_rows and identify().awaits_group

    def open(self, source: str, *, now: bool) -> None:
        """Create the rank's files, unless the rank is still to be told and they can wait."""
        identity = self._group or identify()
        self._waiting_since = self._waiting_since or time.monotonic()
        patient = identity.awaits_group and time.monotonic() - self._waiting_since < GROUP_WAIT_S
        if patient and not now:
            return
        if "://" in self._given:
            raise TraceMLError(f"{self._given} is a URL; record to a folder and copy it there")
        if self._run_dir is None:
            name = (script_path() or Path("python")).stem
            self._run_dir = attempts.default_run_dir(self._folder, name, identity)
        attempt, self._release = attempts.join_attempt(self._run_dir, identity)
        info = RankInfo(
            attempt,
            identity.rank,
            source,
            "running",
            world_size=identity.world_size,
            host=socket.gethostname(),
            pid=os.getpid(),
            folder_inode=self._run_dir.stat().st_ino,
            launch=self._launch,
            start_us=self._start_us,
        )
        self.identity, self.files = identity, RankFiles(self._run_dir, info, self.epoch_ns)

    def is_bystander(self) -> bool:
        """Whether this process made no step in a run where others record, such as its children."""
        return (
            self.files is not None
            and self.identity is not None
            and self.identity.job is None
            and not self.files.step_rows
            and attempts.has_other_attempts(self.files.run_dir, self.files.info.attempt)
        )

    def leave(self, finish: Callable[[RankFiles], None]) -> None:
        """Take the files back or, if they hold steps, `finish` them."""
        files, self.files, self._waiting_since = self.files, None, None
        self._run_dir = self._folder if self._given else None
        if files and not files.remove():
            finish(files)
        elif files:
            self._release()
            if not self._given:
                attempts.remove_if_unused(files.run_dir)


def has_launch_recorded() -> bool:
    """Whether any process of this `traceml run` is a rank. True if the folder does not say."""
    launch, run_dir = os.environ.get("_TRACEML_LAUNCH"), os.environ.get("TRACEML_RUN_DIR", "")
    found_none = threading.Event()

    def look() -> None:
        with suppress(OSError):
            infos = map(read_info, Path(run_dir, RANKS_DIR).glob("*.json"))
            if not any(info and info.launch == launch for info in infos):
                found_none.set()

    thread = HiddenThread(look)
    thread.start()
    thread.join(_LOOK_S)
    return not found_none.is_set()


def _start_us() -> int:
    """When the process began, unless it has had another life: a notebook, an earlier recording."""
    fresh = os.getpid() not in _recorded_before and "ipykernel" not in sys.modules
    _recorded_before.add(os.getpid())
    return (process_start_us(os.getpid()) if fresh else None) or time.time_ns() // 1000
