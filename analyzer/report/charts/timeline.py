"""Lays the steps of every rank out on one time axis."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from traceml.errors import TraceMLError
from traceml.format.schema import PHASES

# About 150 MB of JSON, which a browser tab still opens.
_MOST_ROWS = 200_000

COUNTERS = ("rss_bytes", "gpu_allocated_bytes", "gpu_reserved_bytes")
SCHEMATIC = "Only each step's totals were recorded, so the order inside a step is schematic."


@dataclass(frozen=True)
class Timeline:
    # Sorted by attempt, rank and step: attempt, rank, host, step, status, warmup, clock, at_us,
    # wall_us, <phase>_us, the counters, and user_phases (a list of {phase, us}, or null).
    steps: pl.DataFrame
    notes: tuple[str, ...]


def timeline(sql: Callable[[str], pl.DataFrame]) -> Timeline:
    notes = [SCHEMATIC]
    wanted = "true"
    if (end := _end(sql)) is not None:
        wanted = f"step < {end}"
        notes.append(f"The timeline stops before step {end}, to stay small. Use --steps A:B.")
    times = ", ".join(f"round({x}_ms * 1000)::bigint as {x}_us" for x in ("start", "wall", *PHASES))
    steps = sql(
        f"""select attempt, rank, host, step, status, warmup, clock, {times}, {", ".join(COUNTERS)}
            from steps left join (select attempt, rank, host from ranks) using (attempt, rank)
            where {wanted} and wall_ms is not null order by attempt, rank, step"""
    )
    if steps.is_empty():
        raise TraceMLError(
            "There are no steps to export. Check --steps against what traceml analyze reports; "
            "a run made with traceml watch has none."
        )
    built_in = ", ".join(f"'{name}'" for name in PHASES)
    own = sql(
        f"""select attempt, rank, step, phase, round(ms * 1000)::bigint as us from phases
            where {wanted} and phase not in ({built_in}) and ms > 0 order by phase"""
    )
    keys = ["attempt", "rank", "step"]
    own = own.group_by(keys).agg(user_phases=pl.struct("phase", "us"))
    steps = steps.join(own, on=keys, how="left", maintain_order="left")
    if steps["start_us"].has_nulls():
        notes.append("The source has no start times, so its steps are laid end to end.")
    elif steps["host"].n_unique() > 1:
        notes.append("Hosts share no clock, so each one's first step is drawn at the same time.")
    return Timeline(_place(steps), tuple(notes))


def _end(sql: Callable[[str], pl.DataFrame]) -> int | None:
    """The first step that does not fit, if any. It takes little memory, however long the run is."""
    first, last, rows = sql("select min(step), max(step), count(step) from steps").row(0)
    if rows <= _MOST_ROWS:
        return None
    width = (last - first) // _MOST_ROWS + 1
    end: int | None = sql(
        f"""select min(start) filter (rows > {_MOST_ROWS} and start > {first}) from (
                select min(step) as start, sum(count(*)) over (order by min(step)) as rows
                from steps group by (step - {first}) // {width})"""
    ).item()
    return end


def _place(steps: pl.DataFrame) -> pl.DataFrame:
    wall, rank = pl.col("wall_us"), ("attempt", "rank")
    if steps["start_us"].has_nulls():
        # Every rank begins a step when the slowest has finished the one before.
        longest = steps.group_by("attempt", "step").agg(wall.max()).sort("attempt", "step")
        starts = longest.select("attempt", "step", at_us=(wall.cum_sum() - wall).over("attempt"))
        steps = steps.join(starts, on=["attempt", "step"], maintain_order="left")
    else:
        # A device's step can outlast the host's, and slices of one track may not overlap.
        before = (wall.cum_sum() - wall).over(rank)
        origin = pl.col("start_us").min().over("attempt", "host")
        steps = steps.with_columns(before=before, at_us=pl.col("start_us") - origin - before)
        steps = steps.with_columns(at_us=pl.col("at_us").cum_max().over(rank) + pl.col("before"))
    length = pl.col("length")
    lengths = steps.group_by("attempt").agg(length=(pl.col("at_us") + wall).max()).sort("attempt")
    offsets = lengths.select("attempt", offset=length.cum_sum() - length)
    steps = steps.join(offsets, on="attempt", maintain_order="left")
    return steps.with_columns(at_us=pl.col("at_us") + pl.col("offset"))
