"""The clock. The time between two transitions is charged to the slot that was on top.

Whoever enters a slot keeps the one that it displaced and enters that again to leave, so the stack
of open phases lives in the callers' frames and the slots always add up to the wall time.
"""

from time import perf_counter_ns
from typing import TYPE_CHECKING

from traceml.recorder.patches import hide_from_compiler
from traceml.trace.schema import PHASES

if TYPE_CHECKING:
    from traceml.recorder.device_steps import DeviceSteps

SLOTS = {name: slot for slot, name in enumerate(PHASES)}
INPUT, H2D, FORWARD, BACKWARD, SYNC, OPTIMIZER, CHECKPOINT, EVAL, COMPILE, GC, OTHER = range(11)

# What a validation loop is made of. Whether it was one is known only afterwards, so each of these
# has two scratch slots: for time that is certain to stay what it is, and for time in doubt.
MOVABLE = (INPUT, H2D, FORWARD, OTHER)
KEPT = range(OTHER + 1, OTHER + 1 + len(MOVABLE))
HELD = range(KEPT.stop, KEPT.stop + len(MOVABLE))
# Scratch slots are never on top, so `top >= OTHER` means that the user's own code is running.
FIRST_USER_SLOT = HELD.stop
# Names made from a counter must not grow every step's row for good.
MAX_USER_PHASES = 256

Moves = tuple[tuple[int, int], ...]
RESTORE: Moves = (*zip(KEPT, MOVABLE, strict=True), *zip(HELD, MOVABLE, strict=True))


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

    def move(self, moves: Moves) -> None:
        """Give what each source slot has been charged in this step to its target."""
        ns = self.ns
        for source, target in moves:
            if ns[source]:
                ns[target] += ns[source]
                ns[source] = 0
        if self.device is not None:
            self.device.move(moves)

    def cut(self) -> list[int]:
        """Return the slots as charged so far, and start again from zero."""
        fresh = [0] * len(self.ns)
        ns, self.ns = self.ns, fresh
        return ns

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
