"""Where the training thread is, as the step path tells it and as a heartbeat stores it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from traceml.format.layout import Heartbeat
from traceml.format.schema import PHASES


class Position(NamedTuple):
    step: int | None
    phase: str | None
    since_ns: int  # the last transition, on time.perf_counter_ns
    phases_ns: Sequence[int]  # the open step up to that transition
    watched: int  # bit i is set if PHASES[i] is watched
    collectives: int
    batches: int


def heartbeat(
    position: Position, location: str | None, stack: str | None, dropped_rows: int
) -> Heartbeat:
    phase_us = max(0, time.perf_counter_ns() - position.since_ns) // 1000
    phases_us = {}
    if position.step is not None:
        for index, (name, ns) in enumerate(zip(PHASES, position.phases_ns, strict=False)):
            if ns or position.watched >> index & 1:
                phases_us[name] = ns // 1000
        phase = position.phase or "other"
        phases_us[phase] = phases_us.get(phase, 0) + phase_us
    return Heartbeat(
        time_us=time.time_ns() // 1000,
        step=position.step,
        step_us=sum(phases_us.values()),
        phase=position.phase,
        phase_us=phase_us,
        phases_us=phases_us,
        collectives=position.collectives,
        batches=position.batches,
        location=location,
        stack=stack,
        dropped_rows=dropped_rows,
    )
