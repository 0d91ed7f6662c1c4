"""Samples a process's loader workers."""

import multiprocessing.process
import os
import time
from collections.abc import Callable
from contextlib import suppress

from traceml.recorder.procfs import TICKS_PER_S, field, read_once, stat_fields

_LOADER_NAME = b"(pt_data_worker)"  # torch names its workers so
# Private memory takes a walk through each worker's page tables, which may be milliseconds for each
# gigabyte. It gets at most this share of a core, after enough readings to show a leak.
_MEMORY_BUDGET = 0.002
_FREE_READINGS = 10


class Workers:
    def __init__(self) -> None:
        self._counters: dict[int, tuple[float, float, int]] = {}
        self._memory_due = 0.0
        self._memory_readings = 0

    def sample(self, elapsed_s: float, pause: Callable[[], None]) -> dict[str, float | None]:
        stats = _find()
        earlier, self._counters = self._counters, {}
        if not stats:
            return {"workers": 0} if os.path.exists("/proc") else {}
        cores: set[int] = set()
        for pid, stat in stats.items():
            pause()
            fields = stat_fields(stat)
            waited = read_once(f"/proc/{pid}/schedstat").split()[1:2]
            self._counters[pid] = (
                (int(fields[11]) + int(fields[12])) / TICKS_PER_S,
                int(waited[0]) / 1e9 if waited else 0.0,
                field(read_once(f"/proc/{pid}/io"), b"read_bytes:") or 0,
            )
            with suppress(OSError):
                cores |= os.sched_getaffinity(pid)
        # A worker that is new has done all of its work since the last sample.
        cpu, runqueue, read = (
            sum(
                max(0, now[i] - earlier.get(pid, (0, 0, 0))[i])
                for pid, now in self._counters.items()
            )
            / elapsed_s
            for i in range(3)
        )
        return {
            "workers": len(stats),
            "workers_cores": len(cores) or None,
            "workers_cpu_percent": 100 * cpu,
            "workers_runqueue_percent": 100 * runqueue,
            "workers_read_bytes_per_s": read,
            "workers_private_bytes": self._private_bytes(pause),
        }

    def _private_bytes(self, pause: Callable[[], None]) -> int | None:
        """Not the resident size, which stays the same while a worker copies its parent's pages."""
        if time.monotonic() < self._memory_due:
            return None
        cost_s, total = 0.0, 0
        for pid in self._counters:
            pause()
            start = time.thread_time()
            pages = read_once(f"/proc/{pid}/smaps_rollup")
            cost_s += time.thread_time() - start
            private_kb = field(pages, b"Private_Dirty:")
            if private_kb is None:  # it has just ended, and a part of the sum would mislead
                return None
            total += private_kb * 1024
        self._memory_readings += 1
        if self._memory_readings >= _FREE_READINGS:
            self._memory_due = time.monotonic() + cost_s / _MEMORY_BUDGET
        return total


def _find() -> dict[int, bytes]:
    """The /proc/<pid>/stat of torch's workers or, without any, of a pool that the job made."""
    # Unlike active_children(), this reaps nothing. It also finds the children of a fork server.
    children = list(getattr(multiprocessing.process, "_children", ()))
    stats = {}
    for child in children:
        with suppress(ValueError):  # it was closed meanwhile
            stat = read_once(f"/proc/{child.pid}/stat") if child.daemon else b""
            if stat and stat_fields(stat)[0] != b"Z":
                stats[child.pid] = stat
    return {pid: stat for pid, stat in stats.items() if _LOADER_NAME in stat} or stats
