"""What every rule starts from: the steady state in a few numbers, and the recorded context."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.aggregates.frames import Aggregates
from traceml.analyzer.formatting import duration, percent
from traceml.analyzer.result import Finding
from traceml.analyzer.storage.states import last_attempt
from traceml.analyzer.thresholds import Thresholds
from traceml.format.schema import PHASES

COMPUTE = ("forward", "backward", "optimizer")
# Work that a job schedules. The rank that does it is no straggler, and its steps are no slowdown.
SCHEDULED = ("checkpoint", "eval", "compile")
_NAMES = {
    "h2d": "copies to the GPU",
    "optimizer": "the optimizer",
    "sync": "collectives",
    "checkpoint": "a checkpoint",
    "eval": "validation",
    "compile": "the compiler",
    "gc": "garbage collection",
    "other": "code outside the model",
}


def phase_name(phase: str) -> str:
    """A phase in words that can follow "in"."""
    return _NAMES.get(phase, phase)


def sentences(*parts: str | None) -> str:
    return " ".join(part[0].upper() + part[1:] for part in parts if part)


@dataclass(frozen=True)
class Evidence:
    data: Aggregates
    thresholds: Thresholds
    source: str | None
    steps: int  # steady steps
    wall_ms: float  # the mean steady step
    mean: dict[str, float]  # of each measured phase, per step and rank
    readings: dict[str, float]  # means of the system samples in the steady state
    on_gpu: bool  # the phases are on a device's timeline

    @property
    def enough_steps(self) -> bool:
        chosen = self.source == "profiler" or self.steps * self.wall_ms >= limits.LONG_STEPS_MS
        least = limits.MIN_CHOSEN_STEPS if chosen else limits.MIN_STEPS
        return self.steps >= least and self.wall_ms > 0

    @property
    def compute_known(self) -> bool:
        """Whether the model's time was measured. If not, it is somewhere in `other`."""
        return "backward" in self.mean and self.compute_ms > 0

    @property
    def compute_ms(self) -> float:
        return sum(self.mean.get(phase, 0.0) for phase in COMPUTE)

    @property
    def wanders(self) -> bool:
        """Whether the machine's own changes of speed could pass for a finding."""
        short = self.steps * self.wall_ms < limits.WANDER_RUN_MS
        return short and not self.on_gpu and self.source != "table"

    @property
    def staged(self) -> bool:
        """Whether ranks do different work, as the stages of a pipeline do."""
        return self.data.ranks["group"].drop_nulls().n_unique() > 1

    def share(self, reading: str) -> float:
        """A reading in percent as a fraction; 0 if it was not measured."""
        return self.readings.get(f"{reading}_percent", 0.0) / 100

    @property
    def awake(self) -> float:
        """How much of a rank's own work is on a core or waiting for one. 1 if unknown."""
        own_ms = self.wall_ms - self.mean.get("sync", 0.0)
        if "thread_cpu_percent" not in self.readings or own_ms <= 0:
            return 1.0
        share = sum(map(self.share, ("thread_cpu", "thread_runqueue", "workers_cpu")))
        return min(share * self.wall_ms / own_ms, 1.0)

    @property
    def local_ranks(self) -> int:
        """The most ranks on one host in the last attempt."""
        hosts = Counter(state.info.host for state in last_attempt(self.data.states))
        return max(hosts.values(), default=1)

    def matters(self, ms: float) -> bool:
        """Whether losing `ms` in every step is worth a warning."""
        return ms / self.wall_ms >= self.thresholds.warning - 1e-9

    def part(self, ms: float) -> str:
        """Such as "40.0 ms of a 100 ms step (40%)"."""
        return f"{duration(ms)} of a {duration(self.wall_ms)} step ({percent(ms / self.wall_ms)})"

    def part_in(self, phase: str, ms: float) -> str:
        """Like `part`, for a finding that may have only some of its phase."""
        if ms >= limits.WHOLE_PHASE * self.mean[phase]:
            return self.part(ms)
        return f"{self.part(self.mean[phase])}, of which {duration(ms)} counts here"

    def loss(
        self, status: str, cause: str | None, ms: float, why: str, advice: str, **fields: Any
    ) -> Finding:
        """A finding that costs `ms` in the mean step."""
        # Something of a step always remains, however completely one cost dwarfs the rest.
        share = min(ms / self.wall_ms, 0.999)
        severity = self.thresholds.severity(share + 1e-9)
        lost_s = share * self.wall_ms * self.steps / 1e3
        return Finding(status, cause, severity, why, advice, lost_s, 1 / (1 - share), **fields)

    def setting(self, key: str) -> float | None:
        """A recorded setting that is a number."""
        try:
            value = float(self.data.environment.get(key, ""))
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    def is_set(self, key: str) -> bool:
        return self.data.environment.get(key, "").lower() in ("true", "1")

    @property
    def cores(self) -> float | None:
        return self.readings.get("cpu_limit_cores") or self.setting("cpu.limit_cores")

    def location(self, phase: str | None, ranks: Sequence[int] = ()) -> str | None:
        """The line of the user's code that the phase's stack samples point to, if they agree.

        With `ranks`, it is the line on which they spend more than the other ranks do.
        """
        if phase is None or self.data.stacks.is_empty():
            return None
        rows = self.data.stacks.filter(pl.col("phase") == phase)
        spent = pl.col("ms")
        if ranks:
            others = max(self.data.ranks["rank"].n_unique() - len(ranks), 1)
            inside = pl.col("rank").is_in(list(ranks))
            spent = spent / pl.when(inside).then(len(ranks)).otherwise(-others)
        lines = rows.group_by("location").agg(spent.sum(), pl.sum("samples")).rows()
        total = sum(ms for _, ms, _ in lines if ms > 0)
        seen = ((ms, line) for line, ms, count in lines if line and count >= limits.MIN_SAMPLES)
        ms, line = max(seen, default=(0.0, None))
        return line if ms > 0 and ms >= limits.LOCATION_SHARE * total else None

    def throttling(self, where: pl.Expr) -> str | None:
        """A sentence, if the GPU was held back in most samples `where`, and seldom in the rest."""
        if "gpu_sm_mhz" not in self.readings and "gpu_util_percent" not in self.readings:
            return None
        samples = self.data.system.filter("steady").drop_nulls("gpu_throttle")
        inside, outside = samples.filter(where), samples.filter(~where)
        held = [reason for reason in inside["gpu_throttle"] if reason]
        elsewhere = (outside["gpu_throttle"] != "").sum()
        if 2 * len(held) <= len(inside) or 2 * elsewhere > len(outside):
            return None
        reason = max(sorted(set(held)), key=held.count).replace("_", " ").replace(",", ", ")
        return f"The GPU was throttled ({reason}) in {percent(len(held) / len(inside))} of samples."


def _steady_samples(system: pl.DataFrame) -> pl.DataFrame:
    """Rates are since the sample before, so the first steady one is partly about start-up."""
    whole = system.filter("steady", pl.col("steady").shift().over("attempt", "rank"))
    return whole if len(whole) else system.filter("steady")


def gather(data: Aggregates, thresholds: Thresholds) -> Evidence:
    steps, wall_ms = int(data.series["steps"].sum()), 0.0
    mean: dict[str, float] = {}
    on_gpu = False
    if steps:
        names = ("wall", *PHASES, "gpu_busy")
        measured = [name for name in names if data.series[f"{name}_ms"].count()]
        totals = data.series.select(
            (pl.col(f"{name}_ms") * pl.col("steps")).sum() for name in measured
        )
        mean = {name: total / steps for name, total in zip(measured, totals.row(0), strict=True)}
        on_gpu = bool(mean.pop("gpu_busy", 0.0) or data.ranks["device_rows"].sum())
        wall_ms = mean.pop("wall", 0.0)
        if "sync" not in mean or mean["sync"] == 0:
            # Ranks that do not wait for each other differ, and the job ends with the slowest.
            spent = data.ranks.group_by("attempt").agg((pl.col("wall_ms") * pl.col("steps")).max())
            wall_ms = max(wall_ms, float(spent["wall_ms"].sum()) / steps)
    samples = _steady_samples(data.system) if steps else data.system
    numbers = [name for name, kind in samples.schema.items() if kind.is_numeric()]
    means = samples.select(pl.col(numbers).mean()).row(0, named=True) if len(samples) else {}
    readings = {name: v for name, v in means.items() if v is not None and math.isfinite(v)}
    source = data.states[-1].info.source if data.states else None
    return Evidence(data, thresholds, source, steps, wall_ms, mean, readings, on_gpu)
