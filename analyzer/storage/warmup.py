"""Finds where an attempt's warm-up ends."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from traceml.analyzer import thresholds as limits


class HeadStep(NamedTuple):
    step: int
    wall_us: int
    compile_us: int
    scheduled_us: int  # checkpoints and validation, which are no sign of a cold start


def first_steady_step(head: Sequence[HeadStep], recorded: bool) -> int | None:
    """The number of the first step after warm-up, or None if there is no warm-up.

    A recorded step 0 is always warm-up; a table may begin anywhere in a job. The first compile is
    warm-up too, but a later one is a cost that the report has to show.
    """
    if len(head) < 3:
        return None
    limit = max(1, len(head) // 4)
    work = [step.wall_us - step.compile_us - step.scheduled_us for step in head]
    later = sorted(work[limit : limit + limits.HEAD_STEPS // 4])
    tail_us = later[int(0.95 * (len(later) - 1))]
    slow = max(limits.COLD_RATIO * median(later), tail_us / limits.NEARLY_ALL)
    count = int(recorded and head[0].step == 0)
    compiles = [index for index, step in enumerate(head[: limit + 1]) if step.compile_us]
    if compiles and compiles[0] < limit:
        # The optimizer's state and DDP's buckets exist from the second step on, which recompiles.
        count = 2 if compiles[:2] == [0, 1] else compiles[0] + 1
    for index in range(count, limit):
        # Start-up costs come in bursts: DDP rebuilds its buckets in the second step, for one.
        if index >= count + limits.REPEATS:
            break
        if work[index] > slow:
            count = index + 1
    return head[count].step if count else None
