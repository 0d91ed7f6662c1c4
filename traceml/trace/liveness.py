"""Evidence of whether a rank still runs: its process on this host, its journal from any other."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from traceml.trace.layout import JOURNAL_DIR, RankInfo

# A live rank appends twice a second, so this is several missed turns.
GROWTH_WAIT_S = 2.0
# A rank on another host cannot be asked. Native code can keep it quiet for a while.
REMOTE_SILENCE_S = 60.0
# A process that began this much later than a rank only has its id. Allows for a corrected clock.
_REUSED_AFTER_US = 30_000_000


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


def last_write_us(run_dir: Path, attempt: int, rank: int) -> int:
    """When a rank last added to a journal, by the file system's clock; 0 if it has none."""
    latest = 0
    for path in (run_dir / JOURNAL_DIR).glob(f"a{attempt}-r{rank}-*.journal"):
        # NFS answers `stat` from a cache, and asks the server on `open`.
        with suppress(FileNotFoundError), path.open("rb") as file:
            latest = max(latest, os.fstat(file.fileno()).st_mtime_ns // 1000)
    return latest


def is_alive(run_dir: Path, info: RankInfo) -> bool:
    if info.state != "running":
        return False
    if is_local(info):
        return runs_here(info)
    return time.time() - last_write_us(run_dir, info.attempt, info.rank) / 1e6 < REMOTE_SILENCE_S
