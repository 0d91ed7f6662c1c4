"""Reads the few figures of Linux that psutil does not give."""

from contextlib import suppress
from pathlib import Path


def read(path: str | Path) -> bytes:
    """Empty where there is no such file, or no longer."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(2**16)
    return b""


def field(content: bytes, name: bytes) -> int | None:
    """The number after `name` at the start of a line."""
    start = 0 if content.startswith(name) else content.find(b"\n" + name) + 1 or None
    if start is None:
        return None
    return int(content[start + len(name) : start + len(name) + 40].split(None, 1)[0])


def scheduled_s(task: str) -> list[float]:
    """How long a process or thread has run, and how long it has waited for a core."""
    return [int(ns) / 1e9 for ns in read(f"/proc/{task}/schedstat").split()[:2]]
