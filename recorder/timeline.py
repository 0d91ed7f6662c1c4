"""The clock. The time between two transitions is charged to the slot that was on top.

Whoever enters a slot keeps the one that it displaced and enters that again to leave, so the stack
of open phases lives in the callers' frames and the slots always add up to the wall time.
"""

from collections.abc import Callable
from time import perf_counter_ns
from typing import TYPE_CHECKING

from traceml.format.schema import PHASES
from traceml.recorder.patches import hide_from_compiler

if TYPE_CHECKING:
    from traceml.recorder.device_steps import DeviceSteps

SLOTS = {name: slot for slot, name in enumerate(PHASES)}
INPUT, H2D, FORWARD, BACKWARD, SYNC, OPTIMIZER, CHECKPOINT, EVAL, COMPILE, GC, OTHER = range(11)

# What a validation loop is made of. Whether it was one is known only afterwards, so each of these
# has two scratch slots: how much of its time is certain to stay, and time that is set aside.
MOVABLE = (INPUT, H2D, FORWARD, OTHER)
KEPT = slice(OTHER + 1, OTHER + 1 + len(MOVABLE))
HELD = slice(KEPT.stop, KEPT.stop + len(MOVABLE))
# Scratch slots are never on top, so `top >= OTHER` means that the user's own code is running.
FIRST_USER_SLOT = HELD.stop
# Names made from a counter must not grow every step's row for good.
MAX_USER_PHASES = 256

# Shifts time between a step's slots, on the host's clock and later on the device's.
Move = Callable[[list[int]], None]
_SCRATCH = [(slot, KEPT.start + index, HELD.start + index) for index, slot in enumerate(MOVABLE)]


def keep(slots: list[int]) -> None:
    """What has been charged so far is no validation."""
    slots[KEPT] = slots[INPUT], slots[H2D], slots[FORWARD], slots[OTHER]


def hold(slots: list[int]) -> None:
    """What has been charged since `keep` may be."""
    for slot, kept, held in _SCRATCH:
        slots[held] += slots[slot] - slots[kept]
        slots[slot] = slots[kept]


def keep_held(slots: list[int]) -> None:
    for slot, kept, held in _SCRATCH:
        slots[slot] += slots[held]
        slots[kept] += slots[held]
        slots[held] = 0


def evaluate_held(slots: list[int]) -> None:
    slots[EVAL] += sum(slots[HELD])
    slots[HELD] = [0] * len(MOVABLE)


@hide_from_compiler
class Timeline:
    __slots__ = ("device", "ns", "since_ns", "top", "user_slots")

    def __init__(self) -> None:
        self.top = OTHER
        self.since_ns = perf_counter_ns()
        self.ns = [0] * FIRST_USER_SLOT
        self.user_slots: dict[str, int] = {}
        self.device: DeviceSteps | None = None  # repeats every transition on the GPU's clock

    def enter(self, slot: int) -> int:
        """Put `slot` on top, and return the one that was."""
        outer = self.top
        now_ns = perf_counter_ns()
        # A signal handler that saves a checkpoint can run between any two of these lines.
        if now_ns > self.since_ns:
            self.ns[outer] += now_ns - self.since_ns
            self.since_ns = now_ns
        self.top = slot
        if self.device is not None:
            self.device.mark(outer)
        return outer

    def move(self, move: Move) -> None:
        move(self.ns)
        if self.device is not None:
            self.device.move(move)

    def user_slot(self, name: str) -> int:
        if name not in self.user_slots:
            if len(self.user_slots) >= MAX_USER_PHASES:
                return OTHER
            self.ns.append(0)
            self.user_slots[name] = len(self.ns) - 1
        return self.user_slots[name]

    def phases(self, slots: list[int], unwatched: tuple[int, ...]) -> list[int]:
        """`slots` as built-in phases. The user's own count as `other`, as do unwatched ones."""
        phases = slots[: OTHER + 1]
        if self.user_slots:
            phases[OTHER] += sum(slots[FIRST_USER_SLOT:])
        for slot in unwatched:
            phases[OTHER] += phases[slot]
            phases[slot] = 0
        return phases

    def user_phases(self, slots: list[int]) -> list[tuple[str, int]]:
        pairs = zip(self.user_slots, slots[FIRST_USER_SLOT:], strict=False)
        return [(name, amount) for name, amount in pairs if amount]


def phase_name(slot: int) -> str:
    return PHASES[min(slot, OTHER)]
