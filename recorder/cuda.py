"""Reads the clock and the allocator of a CUDA device without ever waiting for it.

An event recorded on a stream takes the device's time when the stream reaches it. The gaps between
consecutive events therefore tile the device's timeline, idle time included.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from traceml.recorder.patches import hide_from_compiler

# Room for a step with a long validation loop, or with every layer of a large model timed.
MAX_EVENTS = 65_536
# Far more steps than a driver lets the host run ahead, so only a hung device gets here.
MAX_PENDING = 1_024
# Logged numbers on their way to the host.
VALUE_SLOTS = 4_096
# The kernel launched last needs a moment to start and finish even on an idle device.
CATCH_UP_GRACE_NS = 50_000

# Events are reused and never destroyed: destroying one is a CUDA call too, and the garbage
# collector could make it during a graph capture, on another thread or in a forked loader worker.
_free_events: defaultdict[int, list[Any]] = defaultdict(list)
_created_events: list[Any] = []


class Memory(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    alloc_retries: int


class Mark:
    """A point on the device's timeline. Its event goes back to the pool when it is dropped."""

    __slots__ = ("_pool", "early_ms", "event")

    def __init__(self, event: Any, pool: list[Any]) -> None:
        self.event = event
        self._pool = pool
        # By how much the device passed this mark before an earlier one on another stream.
        self.early_ms = 0.0

    def __del__(self) -> None:
        self._pool.append(self.event)


@hide_from_compiler
def capturing() -> bool:
    """Whether a graph is being captured. Querying an event then would invalidate the capture."""
    return bool(torch.cuda.is_current_stream_capturing())


def read_memory(index: int) -> Memory | None:
    """The caching allocator's counters. They are kept on the host, so this needs no context."""
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        allocated = stats["allocated_bytes"]["all"]
        reserved = stats["reserved_bytes"]["all"]["current"]
        return Memory(allocated["current"], reserved, allocated["peak"], stats["num_alloc_retries"])
    except (RuntimeError, KeyError):  # a pluggable allocator keeps none
        return None


def fullest_device() -> int | None:
    """The device that holds most of this process's tensors, if any holds some."""
    if not torch.cuda.is_initialized():
        return None
    readings = {index: read_memory(index) for index in range(torch.cuda.device_count())}
    held = {index: memory.allocated_bytes for index, memory in readings.items() if memory}
    return max(held, key=held.__getitem__) if any(held.values()) else None


def gaps_us(marks: Sequence[Mark]) -> list[int]:
    """The time from each mark to the next. All of them must have been reached."""
    gaps = []
    total_ms = 0.0
    total_us = 0
    for start, end in pairwise(marks):
        gap_ms = start.event.elapsed_time(end.event) - start.early_ms
        end.early_ms = max(-gap_ms, 0.0)
        total_ms += max(gap_ms, 0.0)
        # Rounding the running total keeps many short gaps from drifting.
        gaps.append(round(total_ms * 1000) - total_us)
        total_us += gaps[-1]
    return gaps


@hide_from_compiler
class Gpu:
    """One CUDA device that the job already has tensors on, so that no context is created."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.dropped = False  # whether a bound was ever reached
        self._stream: Any = None
        self._saw_compute = False
        self._pending: deque[tuple[Sequence[Mark], Callable[[list[int]], None]]] = deque()
        self._values: deque[tuple[Mark, Any, Callable[[float], None]]] = deque()
        self._free_slots: list[Any] | None = None

    @property
    def waiting(self) -> int:
        return len(self._pending) + len(self._values)

    def follow_stream(self) -> None:
        """Take the current stream as the one that training runs on.

        Marks stay on it when the job enters another stream to prefetch a batch: that copy overlaps
        with compute, and costs only what this stream later waits for it.
        """
        self._stream = torch.cuda.current_stream(self.index)

    def mark(self) -> Mark | None:
        if capturing():
            return None
        if self._stream is None:
            self.follow_stream()
        return self._record(self.index, self._stream)

    def caught_up(self) -> bool | None:
        """Call it as a compute phase ends, when the current stream is the one it ran on."""
        if capturing():
            return None
        self.follow_stream()
        self._saw_compute = True
        deadline_ns = time.perf_counter_ns() + CATCH_UP_GRACE_NS
        while not self._stream.query():
            if time.perf_counter_ns() >= deadline_ns:
                return False
        return True

    def later(self, marks: Sequence[Mark], done: Callable[[list[int]], None]) -> None:
        if len(self._pending) < MAX_PENDING:
            self._pending.append((marks, done))
        else:
            self.dropped = True

    def read_later(self, tensor: Any, done: Callable[[float], None]) -> None:
        """Queue a copy into pinned memory, behind the kernels that compute the value."""
        if capturing():
            return
        if self._free_slots is None:
            # Once: pinning memory can stall the device.
            with torch.inference_mode(False):
                slots = torch.empty(VALUE_SLOTS, dtype=torch.float64, device="cpu", pin_memory=True)
                self._free_slots = list(slots.unbind())
        if not self._free_slots:
            self.dropped = True
            return
        slot = self._free_slots.pop()
        slot.copy_(tensor.detach().reshape(()).double(), non_blocking=True)
        index = tensor.get_device()
        if mark := self._record(index, torch.cuda.current_stream(index)):
            self._values.append((mark, slot, done))

    def poll(self) -> None:
        """Hand over whatever the device has finished."""
        if capturing():
            return
        if not self._saw_compute:  # as when a graph that warmed up on a side stream is replayed
            self.follow_stream()
        self._saw_compute = False
        # The marks of one step may be on several streams, so the last does not vouch for the rest.
        while self._pending and all(mark.event.query() for mark in reversed(self._pending[0][0])):
            marks, done = self._pending.popleft()
            done(gaps_us(marks))
        while self._values and self._values[0][0].event.query():
            _, slot, take = self._values.popleft()
            take(slot.item())
            if self._free_slots is not None:
                self._free_slots.append(slot)

    def _record(self, index: int, stream: Any) -> Mark | None:
        pool = _free_events[index]
        if pool:
            event = pool.pop()
        elif len(_created_events) < MAX_EVENTS:
            event = torch.cuda.Event(enable_timing=True)
            _created_events.append(event)
        else:
            self.dropped = True
            return None
        event.record(stream)
        return Mark(event, pool)
