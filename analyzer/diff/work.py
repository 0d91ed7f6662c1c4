"""How much work a step does on each side, so that a larger batch is no regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from traceml.analyzer.diff.thresholds import NOTABLE_SHARE
from traceml.analyzer.result import Summary

Unit = Literal["samples", "tokens"]


@dataclass(frozen=True)
class Work:
    """Samples or tokens per step, of all ranks together."""

    unit: Unit
    base: float
    head: float
    assumed: bool = False  # from the loader's batch size, because nothing was counted

    @property
    def ratio(self) -> float:
        return self.head / self.base

    @property
    def differs(self) -> bool:
        return abs(math.log(self.ratio)) > NOTABLE_SHARE


def world_size(summary: Summary) -> int:
    return summary.run.ranks + len(summary.ranks.missing)


def work_per_step(base: Sequence[Summary], head: Sequence[Summary]) -> Work | None:
    def counted(summary: Summary, unit: Unit) -> float:
        # Work that is summed over only some of the ranks would pass for a smaller batch.
        if summary.ranks.missing or (summary.run.ranks > 1 and not summary.run.complete):
            return 0.0
        time = summary.step_time
        rate = time.tokens_per_s if unit == "tokens" else time.samples_per_s
        return (rate or 0.0) * (time.mean_ms or 0.0) / 1000

    def configured(summary: Summary) -> float:
        size = summary.environment.get("loader.batch_size", "")
        return int(size) * world_size(summary) if size.isdecimal() else 0

    unit: Unit
    for unit in ("tokens", "samples"):
        counts = [[counted(summary, unit) for summary in side] for side in (base, head)]
        if min(counts[0] + counts[1]) > 0:
            return Work(unit, fmean(counts[0]), fmean(counts[1]))
    counts = [[configured(summary) for summary in side] for side in (base, head)]
    if min(counts[0] + counts[1]) > 0:
        work = Work("samples", fmean(counts[0]), fmean(counts[1]), assumed=True)
        return work if work.differs else None
    return None
