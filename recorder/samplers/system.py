"""Samples the process and its host. Linux has every figure; other systems have the main ones."""

import os
import threading
import time
from pathlib import Path

import psutil

from traceml.recorder.samplers import procfs
from traceml.recorder.samplers.cgroup import Cgroup
from traceml.recorder.samplers.workers import Workers, cores_of, storage_bytes
from traceml.recorder.switches import CAN_RECORD

if CAN_RECORD:
    import resource

Readings = dict[str, float | None]
# Of a core's times, these are counted in others too.
_GUESTS = ("guest", "guest_nice")


class System:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._process = psutil.Process()
        self._cgroup = Cgroup(proc)
        self._workers = Workers()
        self._thread: tuple[int | None, int | None] = (None, None)  # Python's id, the kernel's
        self._counters: Readings = {}
        self._read_at = 0.0

    def cores(self) -> set[int]:
        return cores_of(self._process)

    def limit_cores(self) -> float:
        cores = len(self.cores())
        return min(cores, self._cgroup.quota_cores() or cores)

    def rss_bytes(self) -> int:
        return self._process.memory_info().rss

    def sample(self, thread_id: int | None) -> Readings:
        """Columns of the `system` table. Rates are since the last call, so the first has none."""
        now = time.monotonic()
        elapsed_s, self._read_at = now - self._read_at, now
        earlier, self._counters = self._counters, self._read_counters(thread_id)
        change = {
            name: value - before
            for name, value in self._counters.items()
            if value is not None and (before := earlier.get(name)) is not None and value >= before
        }
        host_s, periods = change.pop("host_s", 0), change.pop("periods", 0)
        bases = {"host_cpu_percent": host_s, "host_iowait_percent": host_s}
        bases["cpu_throttled_percent"] = periods
        rates = {
            name: value / base * (100 if name.endswith("percent") else 1)
            for name, value in change.items()
            if (base := bases.get(name, elapsed_s))
        }
        return {**rates, **self._read_levels(), **self._workers.sample(elapsed_s)}

    def _read_counters(self, thread_id: int | None) -> Readings:
        """Each is named after the rate that it gives."""
        usage = resource.getrusage(resource.RUSAGE_SELF)  # psutil's switches are one thread's
        read_bytes, write_bytes = storage_bytes(self._process)
        paging = procfs.read("/proc/vmstat")  # psutil's disks count a logical volume twice
        read_kb, written_kb = procfs.field(paging, b"pgpgin "), procfs.field(paging, b"pgpgout ")
        periods, throttled = self._cgroup.periods()
        return {
            "cpu_percent": usage.ru_utime + usage.ru_stime,
            "voluntary_switches_per_s": usage.ru_nvcsw,
            "involuntary_switches_per_s": usage.ru_nivcsw,
            "read_bytes_per_s": read_bytes,
            "write_bytes_per_s": write_bytes,
            "host_read_bytes_per_s": read_kb and read_kb * 1024,
            "host_write_bytes_per_s": written_kb and written_kb * 1024,
            "periods": periods,
            "cpu_throttled_percent": throttled,
            **self._thread_seconds(thread_id),
            **self._host_seconds(),
        }

    def _thread_seconds(self, thread_id: int | None) -> Readings:
        if thread_id != self._thread[0]:
            threads = {thread.ident: thread.native_id for thread in threading.enumerate()}
            # After a fork, Python 3.11 still gives the main thread its parent's id.
            threads[threading.main_thread().ident] = os.getpid()
            self._thread = thread_id, threads.get(thread_id)
            if self._counters:
                return {}  # the last counts were another thread's
        times = procfs.scheduled_s(f"self/task/{self._thread[1]}")
        return dict(zip(("thread_cpu_percent", "thread_runqueue_percent"), times, strict=False))

    def _host_seconds(self) -> Readings:
        """Of the cores that this process may use."""
        cores = self.cores()
        each = psutil.cpu_times(percpu=True) if len(cores) < (os.cpu_count() or 1) else []
        ours = [each[core] for core in cores if core < len(each)] or [psutil.cpu_times()]

        def total(*names: str) -> float:
            return sum(getattr(times, name, 0) for times in ours for name in names)

        host_s = sum(map(sum, ours)) - total(*_GUESTS)
        return {
            "host_s": host_s,
            "host_cpu_percent": host_s - total("idle", "iowait"),
            "host_iowait_percent": total("iowait") if hasattr(ours[0], "iowait") else None,
        }

    def _read_levels(self) -> Readings:
        memory = psutil.virtual_memory()
        cgroup_used, cgroup_limit = self._cgroup.memory()
        return {
            "cpu_limit_cores": self.limit_cores(),
            "threads": self._process.num_threads(),
            "rss_bytes": self.rss_bytes(),
            "host_used_bytes": memory.total - memory.available,
            "host_total_bytes": memory.total,
            "cgroup_used_bytes": cgroup_used,
            "cgroup_limit_bytes": cgroup_limit,
        }
