"""A lag is time that some ranks keep the others waiting. These measures serve every kind."""

from dataclasses import dataclass

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import COMPUTE, Evidence

KINDS: dict[str, tuple[str, ...]] = {
    "INPUT": ("input", "h2d"),
    "COMPUTE": COMPUTE,
    "HOST": ("gc", "other"),
}
OWN = pl.col("own")


@dataclass(frozen=True)
class Lag:
    kind: str  # a key of KINDS
    cause: str
    phase: str | None  # None if the data has no phases to tell
    ms: float  # what it costs the mean step
    slow_ms: float  # own work of the slow ranks
    usual_ms: float  # and of the others
    phase_ms: float  # how much of the difference is in `phase`
    per_step: pl.DataFrame  # attempt, step, ms
    ranks: tuple[int, ...] = ()
    group: str | None = None  # such as "group stage3" or "host node7"
    follows: str | None = None  # "tokens" or "samples"
    onset_step: int | None = None
    last_step: int | None = None  # if it recovered
    period_steps: int | None = None

    @property
    def is_stage(self) -> bool:
        """Whether it is a group's share of the compute, which can be moved but not removed."""
        return self.kind == "COMPUTE" and (self.group or "").startswith("group")


def column_means(rows: pl.DataFrame, names: list[str]) -> dict[str, float]:
    there = [name for name in names if name in rows.columns]
    means = rows.select(pl.col(there).mean()).row(0, named=True) if there else {}
    return {name: means.get(name) or 0.0 for name in names}


def lag_matters(run: Evidence, cells: pl.DataFrame, ms: float) -> bool:
    """Whether a lag is worth reporting. In a pipeline it also lengthens the bubbles, unseen."""
    if run.matters(ms) or not run.staged:
        return run.matters(ms)
    working_ms = cells.group_by("key").agg(OWN.max()).select(OWN.mean()).item()
    return run.matters(ms * run.wall_ms / max(working_ms, (1 - limits.BUBBLES) * run.wall_ms))


def largest_part(run: Evidence, grown: dict[str, float]) -> tuple[str, str | None]:
    """The kind of work, and the phase in it, that holds most of a difference between ranks."""
    kind = max(KINDS, key=lambda kind: sum(grown.get(phase, 0.0) for phase in KINDS[kind]))
    phase = max(KINDS[kind], key=lambda phase: grown.get(phase, 0.0))
    if grown.get(phase, 0.0) <= 0 or (phase == "other" and not run.compute_known):
        return "COMPUTE", None
    return kind, phase


def work_followed(cells: pl.DataFrame) -> str | None:
    """The measure of work, if any, that says which rank is slow in a step."""
    for unit in ("tokens", "samples"):
        if unit in cells.columns:
            work = pl.col(unit) - pl.col(unit).mean().over("key")
            link = cells.select(pl.corr(work, OWN - OWN.mean().over("key"))).item()
            if link is not None and link >= limits.FOLLOWS_WORK:
                return unit
    return None
