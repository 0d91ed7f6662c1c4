"""Reads the clock and the allocator of a CUDA device without ever waiting for it.

An event recorded on a stream takes the device's time when the stream reaches it. The gaps between
consecutive events therefore tile the device's timeline, idle time included.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

# Room for a step with a long validation loop, or with every layer of a large model timed.
MAX_EVENTS = 65_536
# Far more steps than a driver lets the host run ahead, so only a hung device gets here.
MAX_PENDING = 1_024
# Logged numbers on their way to the host.
VALUE_SLOTS = 4_096

# Nothing that we get from the driver is ever freed, not even at exit. Freeing is a CUDA call too:
# the garbage collector could make it during a graph capture or in a forked loader worker, and after
# a CUDA error it warns for an event and aborts the process for pinned memory.
_events: list[Any] = []
_pinned: list[Any] = []
for _kept in (_events, _pinned):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))
_free_events: defaultdict[int, list[Any]] = defaultdict(list)
_free_slots: list[Any] = []


class Memory(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    alloc_retries: int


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


class Gpu:
    """One CUDA device that the job already has tensors on, so that no context is created."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.dropped = False  # whether a bound was ever reached
        self.stream = torch.cuda.current_stream(index)
        self._free = _free_events[index]
        self._latest: dict[int, Any] = {}  # the last event on each stream since `when_done`
        self._pending: deque[tuple[list[Any], Callable[[], None]]] = deque()

    @property
    def waiting(self) -> int:
        return len(self._pending)

    def follow_stream(self) -> None:
        """Take the current stream as the one that training runs on.

        Events stay on it when the job enters another stream to prefetch a batch: that copy overlaps
        with compute, and costs only what this stream later waits for it.
        """
        self.stream = torch.cuda.current_stream(self.index)

    def record(self) -> Any:
        """An event at the present end of the queue, or None. `release` takes it back."""
        if (event := self._take(self._free)) is None:
            return None
        event.record(self.stream)
        self._latest[self.stream.stream_id] = event
        return event

    def release(self, events: Sequence[Any]) -> None:
        self._free += events

    def when_done(self, done: Callable[[], None]) -> None:
        """Have `poll` call `done`, once the device has passed every event recorded so far."""
        self._pending.append((list(self._latest.values()), done))
        self._latest = {}

    def read_later(self, tensor: Any, done: Callable[[float], None]) -> bool:
        """Queue a copy into pinned memory, behind the kernels that compute the value."""
        if capturing():
            return False
        if not _pinned:  # once, for pinning memory can stall the device
            with torch.inference_mode(False):
                slots = torch.empty(VALUE_SLOTS, dtype=torch.float64, device="cpu", pin_memory=True)
                _pinned.append(slots)
                _free_slots.extend(slots.unbind())
        free = _free_events[tensor.get_device()]
        if not _free_slots or (event := self._take(free)) is None:
            self.dropped = True
            return False
        slot = _free_slots.pop()
        slot.copy_(tensor.detach().reshape(()).double(), non_blocking=True)
        event.record(torch.cuda.current_stream(tensor.get_device()))

        def take() -> None:
            done(slot.item())
            _free_slots.append(slot)
            free.append(event)

        self._pending.append(([event], take))
        return True

    def poll(self) -> None:
        """Hand over, in order, whatever the device has finished."""
        pending = self._pending
        while pending and not capturing():
            for event in pending[0][0]:
                if not event.query():
                    return
            pending.popleft()[1]()

    def _take(self, free: list[Any]) -> Any:
        if len(self._pending) >= MAX_PENDING or not (free or len(_events) < MAX_EVENTS):
            self.dropped = True
            return None
        if not free:
            _events.append(torch.cuda.Event(enable_timing=True))
            return _events[-1]
        return free.pop()
