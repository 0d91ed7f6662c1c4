"""The limits that a container or a scheduler has put on this process, in cgroup v1 or v2."""

import os
from collections.abc import Callable
from pathlib import Path

from traceml.recorder.samplers.procfs import field, read

# Version 1 writes "no limit" as a number close to 2**63.
_UNLIMITED_BYTES = 2**60


class Cgroup:
    """The tightest limit may be an ancestor's. Usage is read where the limit is."""

    def __init__(self, proc: Path) -> None:
        self._cpu = _tightest(_lineage(proc, "cpu"), _quota_cores)
        self._memory = _tightest(_lineage(proc, "memory"), _limit_bytes)

    def quota_cores(self) -> float | None:
        return _quota_cores(self._cpu) if self._cpu else None

    def periods(self) -> tuple[int | None, int | None]:
        """How many scheduling periods have passed, and in how many of them it was throttled."""
        stat = read(f"{self._cpu}/cpu.stat") if self._cpu else b""
        return field(stat, b"nr_periods "), field(stat, b"nr_throttled ")

    def memory(self) -> tuple[int | None, int | None]:
        """Bytes used, without the page cache that the kernel can reclaim, and the limit."""
        folder = self._memory
        if folder is None:
            return None, None
        used = read(f"{folder}/memory.current") or read(f"{folder}/memory.usage_in_bytes")
        stat = read(f"{folder}/memory.stat")
        cache = sum(
            field(stat, b"total_" + name) or field(stat, name) or 0
            for name in (b"active_file ", b"inactive_file ")
        )
        return max(0, int(used) - cache) if used else None, _limit_bytes(folder)


def _quota_cores(folder: str) -> float | None:
    quota = read(f"{folder}/cpu.max").split() or (
        read(f"{folder}/cpu.cfs_quota_us").split() + read(f"{folder}/cpu.cfs_period_us").split()
    )
    return int(quota[0]) / int(quota[1]) if len(quota) == 2 and quota[0].isdigit() else None


def _limit_bytes(folder: str) -> int | None:
    limit = (read(f"{folder}/memory.max") or read(f"{folder}/memory.limit_in_bytes")).strip()
    return int(limit) if limit.isdigit() and int(limit) < _UNLIMITED_BYTES else None


def _tightest(folders: list[str], limit: Callable[[str], float | None]) -> str | None:
    limits = {folder: value for folder in folders if (value := limit(folder))}
    return min(limits, key=limits.__getitem__, default=None)


def _lineage(proc: Path, controller: str) -> list[str]:
    """The folder of this process's group and those of its ancestors, the outermost first."""
    groups = {}
    for line in os.fsdecode(read(proc / "cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), Path(path)))
    first_version = controller in groups
    group = groups.get(controller if first_version else "")
    if group is None or not (proc / "mountinfo").exists():
        return []
    for line in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if source[:1] == ["cgroup" if first_version else "cgroup2"] and (
            not first_version or controller in source[-1].split(",")
        ):
            # A container mounts its own group as the root, whatever the host calls that group.
            below = group.relative_to(mount[3]).parts if group.is_relative_to(mount[3]) else ()
            return [os.path.join(mount[4], *below[:depth]) for depth in range(len(below) + 1)]
    return []
