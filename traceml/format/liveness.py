"""Evidence of whether a rank still runs: its process on this host, its journal from any other."""

import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from traceml.format.layout import JOURNAL_DIR, RankInfo, Span, rank_path

# A live rank appends twice a second, so this is several missed turns.
GROWTH_WAIT_S = 2.0
# A rank on another host cannot be asked. Native code can keep it quiet for a while.
REMOTE_SILENCE_S = 60.0
# A process that began this much later than a rank only has its id. Allows for a corrected clock.
_REUSED_AFTER_US = 30_000_000
_POLL_S = 0.02

Key = tuple[int, int]  # attempt and rank


def read_info(path: Path) -> RankInfo | None:
    """A rank's file, or None if it is missing or damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=RankInfo)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def process_start_us(pid: int) -> int | None:
    """When a process of this host began, or None if it has ended."""
    with suppress(OSError, AttributeError):
        # psutil rounds the time of boot to a second, which is more than an elastic restart takes.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
        return None if fields[0] == b"Z" else round((time.time() - age_s) * 1e6)
    import psutil  # which a reader of finished runs, or on Linux of live ones, need not wait for

    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() * 1e6)
    return None


def is_local(info: RankInfo) -> bool:
    return info.pid is not None and info.host == socket.gethostname()


def runs_here(info: RankInfo) -> bool:
    if info.pid is None or not is_local(info):
        return False
    began_us = process_start_us(info.pid)
    return began_us is not None and began_us < (info.start_us or began_us) + _REUSED_AFTER_US


def last_writes_us(run_dir: Path, ranks: Collection[Key]) -> dict[Key, int]:
    """When each rank last added to a journal, by the file system's clock; 0 if it has none."""
    latest = dict.fromkeys(ranks, 0)
    for path in (run_dir / JOURNAL_DIR).glob("*.journal") if ranks else ():
        if (span := Span.parse(path.name)) and (key := span[:2]) in latest and path.is_file():
            # NFS answers `stat` from a cache, and asks the server on `open`.
            with suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
                latest[key] = max(latest[key], os.fstat(file.fileno()).st_mtime_ns // 1000)
    return latest


def last_write_us(run_dir: Path, attempt: int, rank: int) -> int:
    return last_writes_us(run_dir, [(attempt, rank)])[attempt, rank]


def is_alive(info: RankInfo, silent_s: float) -> bool:
    """Whether a rank that has not said that it ended is running, as far as one look can tell."""
    return runs_here(info) if is_local(info) else abs(silent_s) < REMOTE_SILENCE_S


def _wait_s(written_us: dict[Key, int]) -> float:
    """How much longer a live rank may take to write again."""
    still_s = time.time() - max(written_us.values(), default=0) / 1e6
    return max(GROWTH_WAIT_S - max(still_s, 0), 0) if abs(still_s) < REMOTE_SILENCE_S else 0


def growing(run_dir: Path, ranks: Collection[Key]) -> set[Key]:
    """The ranks that still write, though `is_alive` says no. It waits if they wrote just now.

    A host's clock may be wrong, and a container can share our host name and hide its processes.
    """
    before = last_writes_us(run_dir, ranks)
    time.sleep(_wait_s(before))
    return {key for key, us in last_writes_us(run_dir, ranks).items() if us > before[key]}


def starting(run_dir: Path, ranks: Collection[Key]) -> list[RankInfo]:
    """The files that these ranks write just after their first journal. It waits if that is new."""
    paths = [run_dir / rank_path(*key) for key in sorted(ranks)]
    until = time.monotonic() + _wait_s(last_writes_us(run_dir, ranks))
    while time.monotonic() < until and not all(map(os.path.exists, paths)):
        time.sleep(_POLL_S)
    return [info for path in paths if (info := _reread(path)) and run_dir / info.path == path]


def ended_since(run_dir: Path, info: RankInfo) -> bool:
    """Whether a rank has ended by itself since `info`, which says that it runs, was read."""
    now = _reread(run_dir / info.path)
    return now is not None and now.state in ("completed", "failed")


def _reread(path: Path) -> RankInfo | None:
    with suppress(OSError):
        return read_info(path) if path.is_file() else None
    return None
