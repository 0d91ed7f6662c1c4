"""Samples the process and its host. Linux has every figure; other systems have the main ones."""

import os
import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from traceml.recorder.cgroup import Cgroup
from traceml.recorder.procfs import PAGE_BYTES, KernelFiles, field, stat_fields
from traceml.recorder.workers import Workers

Readings = dict[str, float | None]


class System:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._files = KernelFiles()
        self._cgroup = Cgroup(self._files, proc / "self")
        self._workers = Workers()
        self._native_ids: dict[int | None, int | None] = {}
        self._all_cores = os.cpu_count() or 1
        self._counters: Readings = {}
        self._read_at = 0.0

    def close(self) -> None:
        self._files.close()

    def _read(self, name: str) -> bytes:
        return self._files.read(f"{self._proc}/{name}")

    def cores(self) -> set[int]:
        if hasattr(os, "sched_getaffinity"):
            return os.sched_getaffinity(os.getpid())
        return set(range(self._all_cores))

    def limit_cores(self) -> float:
        return min(len(self.cores()), self._cgroup.quota_cores() or self._all_cores)

    def rss_bytes(self) -> int:
        pages = self._read("self/statm").split()
        return int(pages[1]) * PAGE_BYTES if pages else psutil.Process().memory_info().rss

    def sample(self, thread_id: int | None, pause: Callable[[], None]) -> Readings:
        """Columns of the `system` table. Rates are since the last call, so the first has none."""
        now = time.monotonic()
        elapsed_s, self._read_at = now - self._read_at, now
        earlier, self._counters = self._counters, self._read_counters(thread_id)
        change = {
            name: value - before
            for name, value in self._counters.items()
            if value is not None and (before := earlier.get(name)) is not None and value >= before
        }
        ticks, periods = change.pop("ticks", 0), change.pop("periods", 0)
        bases = {"host_cpu_percent": ticks, "host_iowait_percent": ticks}
        bases["cpu_throttled_percent"] = periods
        rates = {
            name: value / base * (100 if name.endswith("percent") else 1)
            for name, value in change.items()
            if (base := bases.get(name, elapsed_s))
        }
        return {**rates, **self._read_levels(), **self._workers.sample(elapsed_s, pause)}

    def _read_counters(self, thread_id: int | None) -> Readings:
        """Each is named after the rate that it gives."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        io, paging = self._read("self/io"), self._read("vmstat")
        read_kb, written_kb = field(paging, b"pgpgin "), field(paging, b"pgpgout ")
        periods, throttled = self._cgroup.periods()
        return {
            "cpu_percent": usage.ru_utime + usage.ru_stime,
            "voluntary_switches_per_s": usage.ru_nvcsw,
            "involuntary_switches_per_s": usage.ru_nivcsw,
            "read_bytes_per_s": field(io, b"read_bytes:"),
            "write_bytes_per_s": field(io, b"write_bytes:"),
            "host_read_bytes_per_s": read_kb and read_kb * 1024,
            "host_write_bytes_per_s": written_kb and written_kb * 1024,
            "periods": periods,
            "cpu_throttled_percent": throttled,
            **self._thread_seconds(thread_id),
            **self._host_ticks(),
        }

    def _thread_seconds(self, thread_id: int | None) -> Readings:
        if thread_id not in self._native_ids:
            threads = {thread.ident: thread.native_id for thread in threading.enumerate()}
            # After a fork, Python 3.11 still gives the main thread its parent's id.
            threads[threading.main_thread().ident] = os.getpid()
            self._native_ids = {thread_id: threads.get(thread_id)}
            if self._counters:
                return {}  # the last counts were another thread's
        times = self._read(f"self/task/{self._native_ids[thread_id]}/schedstat").split()
        names = ("thread_cpu_percent", "thread_runqueue_percent")
        return {name: int(ns) / 1e9 for name, ns in zip(names, times, strict=False)}

    def _host_ticks(self) -> Readings:
        stat, cores = self._read("stat"), self.cores()
        if not stat:
            times = psutil.cpu_times()
            return {"ticks": sum(times), "host_cpu_percent": sum(times) - times.idle}
        whole, *each = stat.partition(b"\nintr")[0].splitlines()
        ours = [line for line in each if int(line[3 : line.index(b" ")]) in cores]
        lines = ours if 0 < len(ours) < len(each) else [whole]
        # user, nice, system, idle, iowait, irq, softirq, steal
        ticks = [sum(map(int, kind)) for kind in zip(*(x.split()[1:9] for x in lines), strict=True)]
        return {
            "ticks": sum(ticks),
            "host_cpu_percent": sum(ticks) - ticks[3] - ticks[4],
            "host_iowait_percent": ticks[4],
        }

    def _read_levels(self) -> Readings:
        memory, process = self._read("meminfo"), stat_fields(self._read("self/stat"))
        total_kb, available_kb = field(memory, b"MemTotal:"), field(memory, b"MemAvailable:")
        if total_kb and available_kb is not None:
            total, available = total_kb * 1024, available_kb * 1024
        else:
            total, available = psutil.virtual_memory()[:2]
        cgroup_used, cgroup_limit = self._cgroup.memory()
        return {
            "cpu_limit_cores": self.limit_cores(),
            "threads": int(process[17]) if process else psutil.Process().num_threads(),
            "rss_bytes": self.rss_bytes(),
            "host_used_bytes": total - available,
            "host_total_bytes": total,
            "cgroup_used_bytes": cgroup_used,
            "cgroup_limit_bytes": cgroup_limit,
        }
