"""Samples a process's loader workers."""

import multiprocessing.process
import os
import time
from contextlib import suppress

import psutil

from traceml.recorder.samplers import procfs

_LOADER_NAME = "pt_data_worker"  # torch names its workers so
# Private memory takes a walk through each worker's page tables, which may be milliseconds for each
# gigabyte. It gets at most this share of a core, after enough readings to show a leak.
_MEMORY_BUDGET = 0.002
_FREE_READINGS = 10


def cores_of(process: psutil.Process) -> set[int]:
    if hasattr(process, "cpu_affinity"):
        return set(process.cpu_affinity())
    return set(range(os.cpu_count() or 1))


def storage_bytes(process: psutil.Process) -> tuple[int | None, int | None]:
    """Read and written. Neither macOS nor every sandbox counts them."""
    with suppress(AttributeError, OSError, ValueError, RuntimeError, psutil.AccessDenied):
        counters = process.io_counters()
        return counters.read_bytes, counters.write_bytes
    return None, None


class Workers:
    def __init__(self) -> None:
        self._counters: dict[int, tuple[float, float, int]] = {}
        self._memory_due = 0.0
        self._memory_readings = 0

    def sample(self, elapsed_s: float) -> dict[str, float | None]:
        earlier, self._counters = self._counters, {}
        cores: set[int] = set()
        for worker in _find():
            with suppress(psutil.Error):  # it has just ended
                cores |= cores_of(worker)
                self._counters[worker.pid] = (
                    sum(worker.cpu_times()[:2]),
                    sum(procfs.scheduled_s(str(worker.pid))[1:]),
                    storage_bytes(worker)[0] or 0,
                )
        if not self._counters:
            return {"workers": 0}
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
            "workers": len(self._counters),
            "workers_cores": len(cores) or None,
            "workers_cpu_percent": 100 * cpu,
            "workers_runqueue_percent": 100 * runqueue if psutil.LINUX else None,
            "workers_read_bytes_per_s": read if psutil.LINUX else None,
            "workers_private_bytes": self._private_bytes(),
        }

    def _private_bytes(self) -> int | None:
        """Not the resident size, which stays the same while a worker copies its parent's pages.

        Nor psutil's `uss`, which grows as a worker reads a mapped file.
        """
        if time.monotonic() < self._memory_due:
            return None
        began_s, total = time.thread_time(), 0
        for pid in self._counters:
            private_kb = procfs.field(procfs.read(f"/proc/{pid}/smaps_rollup"), b"Private_Dirty:")
            if private_kb is None:  # it has just ended, and a part of the sum would mislead
                return None
            total += private_kb * 1024
        self._memory_readings += 1
        if self._memory_readings >= _FREE_READINGS:
            self._memory_due = time.monotonic() + (time.thread_time() - began_s) / _MEMORY_BUDGET
        return total


def _find() -> list[psutil.Process]:
    """Torch's workers or, without any, those of a pool that the job made."""
    loaders: list[psutil.Process] = []
    others: list[psutil.Process] = []
    # Unlike active_children(), this reaps nothing. It also finds the children of a fork server.
    for child in list(getattr(multiprocessing.process, "_children", ())):
        with suppress(ValueError, psutil.Error):  # it was closed, or has ended
            if child.daemon and (worker := psutil.Process(child.pid)).status() != "zombie":
                (loaders if worker.name() == _LOADER_NAME else others).append(worker)
    return loaders or others
