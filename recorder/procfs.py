"""Reads the kernel's small files.

psutil opens, reads and closes several files for each figure. Every such call gives up the GIL and
may wait 5 ms to get it back, so files that are read all the time stay open here.
"""

import os
from contextlib import suppress
from pathlib import Path

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# The lines for 1,000 cores at the top of /proc/stat.
_MOST_BYTES = 2**16


class KernelFiles:
    def __init__(self) -> None:
        self._open: dict[str | Path, int | None] = {}

    def read(self, path: str | Path) -> bytes:
        """The file's content as of now; empty where there is no such file, or no longer."""
        if path not in self._open:
            self._open[path] = None
            with suppress(OSError):
                self._open[path] = os.open(path, os.O_RDONLY)
        file = self._open[path]
        try:
            return b"" if file is None else os.pread(file, _MOST_BYTES, 0)
        except OSError:
            return b""

    def close(self) -> None:
        while self._open:
            if (file := self._open.popitem()[1]) is not None:
                os.close(file)


def read_once(path: str | Path) -> bytes:
    files = KernelFiles()
    try:
        return files.read(path)
    finally:
        files.close()


def field(content: bytes, name: bytes) -> int | None:
    """The number after `name` at the start of a line."""
    start = 0 if content.startswith(name) else content.find(b"\n" + name) + 1 or None
    if start is None:
        return None
    return int(content[start + len(name) : start + len(name) + 40].split(None, 1)[0])


def stat_fields(content: bytes) -> list[bytes]:
    """/proc/<pid>/stat from its third field on. The second, the name, may hold anything."""
    return content.rpartition(b")")[2].split()
