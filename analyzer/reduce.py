"""Reduces rows of steps to sums, extremes and samples that can be merged across ranges of steps.

Sums are of whole microseconds, so the result is the same however the rows are split. There are
two rounds: totals per rank, which tell how large the run is, and then the rest.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import duckdb
import polars as pl

from traceml.analyzer.scan import Rows
from traceml.trace.schema import PHASES, TIMINGS

# With a bin for each of up to 4,000 attempts to spare, a row's number in the series fits 16 bits.
SERIES_ROWS = 60_000
CELL_ROWS = 2**19
_DETAIL_CELLS = 2**21
# How far a percentile of a run with more than CELL_ROWS rows may be from the exact one.
PERCENTILE_ERROR = 0.002
_STACK_ROWS = 50_000
# DuckDB spills to disk beyond this. With Polars' frames, the process stays under 2 GB.
MEMORY_LIMIT = "1GB"

_OWN = "wall_us - coalesce(sync_us, 0)"
_GPU_TIMES = ("gpu_busy", "gpu_idle", "gpu_exposed_comm")
_AVERAGED = ("samples", "tokens", "caught_up_forward", "caught_up_backward")
_MEMORY = ("rss_bytes", "gpu_allocated_bytes", "gpu_reserved_bytes")

Frames = dict[str, pl.DataFrame]
Reduction = Callable[[duckdb.DuckDBPyConnection, Rows], Frames]
# Runs a reduction over all steps, here or on a cluster, cut at multiples of the given width.
Mapper = Callable[[Reduction, int], list[Frames]]


class _Stream:
    """Shows Polars only the Arrow stream of a result, so that pyarrow need not be imported."""

    def __init__(self, relation: duckdb.DuckDBPyRelation) -> None:
        self._relation = relation

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return self._relation.__arrow_c_stream__()


def frame(connection: duckdb.DuckDBPyConnection, query: str) -> pl.DataFrame:
    # An error in a streamed result would reach us as Polars' own, so the query finishes first.
    connection.execute(f"create or replace temporary table reduced as {query}")
    return pl.DataFrame(_Stream(connection.table("reduced")))


def _figure(constant: Mapping[str, str], function: str, column: str) -> str:
    """SQL for the sum, avg, min or max of a column.

    Doubles are quicker to sum than DuckDB's 128-bit integers, and exact up to 285 years of
    microseconds. A phase's mean counts NULL as 0, because a table may leave it blank in some rows.
    """
    value = constant.get(column)
    if function in ("min", "max"):
        return value or f"{function}({column})"
    if function == "sum":
        return f"({value}::double * count(*))" if value else f"sum({column}::double)"
    if value:
        return f"{value}::double"
    if column.removesuffix("_us") in TIMINGS:
        return f"(sum({column}::double) / count(*))"
    return f"avg({column}::double)"


def totals(connection: duckdb.DuckDBPyConnection, rows: Rows) -> Frames:
    """Per attempt, rank, status and warm-up. Grouping by these is quicker than filtering sums."""
    figure = partial(_figure, rows.constant)
    summed = [*(f"{name}_us" for name in TIMINGS), "samples", "tokens", "batches"]
    greatest = [f"{name}_us" for name in TIMINGS]
    greatest += [*_MEMORY, "gpu_peak_bytes", "gpu_alloc_retries", "step"]
    # One small key in place of three.
    flags = enumerate((rows.warmup, rows.raised, rows.pending))
    kind = " + ".join(f"{flag}::tinyint * {2**bit}::tinyint" for bit, flag in flags)
    attempt = figure("max", "attempt") if "attempt" in rows.constant else "attempt"
    query = f"""
        select {attempt} as attempt, rank, {kind} as kind,
            count(*) as rows, {_device_rows(rows)} as device_rows,
            min(step) as min_step, {figure("min", "start_us")} as min_start_us,
            {", ".join(f"{figure('sum', name)} as {name}" for name in summed)},
            {", ".join(f"{figure('max', name)} as max_{name}" for name in greatest)}
        from ({rows.steps})
        group by {"" if "attempt" in rows.constant else "attempt,"} rank, {kind}
    """
    named = f"""
        select * exclude (kind), kind < 2 as ok, kind & 1 > 0 as warmup, kind & 2 > 0 as raised
        from ({query})
    """
    return {"totals": frame(connection, named)}


def _device_rows(rows: Rows) -> str:
    if clock := rows.constant.get("clock"):
        return f"if({clock} = 'device', count(*), 0)"
    return "count(*) filter (clock = 'device')"


class _Attempt(NamedTuple):
    attempt: int
    longest_rank: int
    steps: int  # steady steps of that rank
    first: int
    last: int
    rows: int


@dataclass(frozen=True)
class Plan:
    """How to bound the second round, decided from the first."""

    attempts: tuple[_Attempt, ...]
    width: int  # steps per row of the series; a power of two, since shifts beat divisions
    detail_from: tuple[int, int] | None  # (attempt, step), where the series is not detail enough
    sampled: float  # the fraction of steps that the cells hold
    warmup_until: int | None  # the last warm-up step
    absent: tuple[str, ...]  # phases that are measured, and 0 in every steady step
    measured: tuple[str, ...]

    @staticmethod
    def of(sums: pl.DataFrame) -> "Plan":
        steady = sums.filter("ok", ~pl.col("warmup"))
        found = (
            steady.sort("attempt", "rows", "rank", descending=[False, True, False])
            .group_by("attempt", maintain_order=True)
            .agg(pl.first("rank", "rows"), pl.min("min_step"), pl.max("max_step"), n=pl.sum("rows"))
        )
        attempts = tuple(_Attempt(*row) for row in found.rows())
        width, detail_from = 1, None
        if sum(a.steps for a in attempts) > SERIES_ROWS:
            span = sum(a.last - a.first + 1 for a in attempts)
            width = 1 << (math.ceil(span / SERIES_ROWS) - 1).bit_length()
            a = max(attempts, key=lambda a: (a.steps, a.attempt))
            fraction = min(1, SERIES_ROWS / a.steps, _DETAIL_CELLS / a.rows)
            detail_from = (a.attempt, a.last + 1 - math.ceil(fraction * (a.last - a.first + 1)))
        greatest = steady.select(pl.max(f"max_{p}_us").alias(p) for p in PHASES).row(0, named=True)
        return Plan(
            attempts=attempts,
            width=width,
            detail_from=detail_from,
            sampled=min(1, CELL_ROWS / max(1, sum(a.rows for a in attempts))),
            warmup_until=sums.filter("warmup").select(pl.max("max_step")).item(),
            absent=tuple(phase for phase in PHASES if greatest[phase] == 0),
            measured=tuple(phase for phase in PHASES if greatest[phase] is not None),
        )

    @property
    def last_step(self) -> int:
        return max((attempt.last for attempt in self.attempts), default=-1)


def details(plan: Plan, connection: duckdb.DuckDBPyConnection, rows: Rows) -> Frames:
    steady = f"from ({rows.steps}) where {rows.ok} and not {rows.warmup}"
    constant = rows.constant | {f"{phase}_us": "0::bigint" for phase in plan.absent}
    figure = partial(_figure, constant)
    queries = {
        "series": _series(plan, figure, steady, plan.width),
        "cells": _cells(plan, constant, steady),
    }
    if plan.sampled < 1:  # otherwise the cells hold every value
        queries["histograms"] = _histograms(plan, rows)
    if plan.warmup_until is not None:
        means = (f"{_figure(rows.constant, 'avg', f'{t}_us')} / 1e3 as {t}_ms" for t in TIMINGS)
        queries["warmup"] = f"""
            select attempt, step, {", ".join(means)} from ({rows.steps})
            where {rows.ok} and {rows.warmup} and step <= {plan.warmup_until}
            group by attempt, step order by attempt, step limit {SERIES_ROWS}
        """
    if plan.detail_from:
        attempt, step = plan.detail_from
        last = f"from ({steady}) where attempt = {attempt} and step >= {step}"
        queries["detail"] = _series(plan, figure, last, 1)
    if rows.phases:
        queries["phases"] = f"""
            select phase, clock, sum(us::double) as us from ({rows.phases})
            where not {rows.warming} group by all
        """
    if rows.stacks:
        queries["stacks"] = f"""
            select attempt, rank, phase, location, sum(us::double) as us, count(*) as samples
            from ({rows.stacks}) where not {rows.warming} and step <= {plan.last_step}
            group by all order by us desc, attempt, rank, phase, location limit {_STACK_ROWS}
        """
    return {name: frame(connection, query) for name, query in queries.items()}


def _series(plan: Plan, figure: Callable[[str, str], str], steady: str, width: int) -> str:
    figures = [
        *(f"{figure('avg', f'{t}_us')} / 1e3 as {t}_ms" for t in (*TIMINGS, *_GPU_TIMES)),
        *(f"{figure('max', f'{phase}_us')} / 1e3 as {phase}_max_ms" for phase in PHASES),
        f"max({_OWN}) / 1e3 as own_max_ms, {figure('min', 'sync_us')} / 1e3 as sync_min_ms",
        *(f"{figure('max', name)} as {name}" for name in (*_MEMORY, "epoch_start")),
        *(f"{figure('avg', name)} as {name}" for name in _AVERAGED),
    ]
    if width == 1:
        return f"""
            select attempt, step, step as slowest_step, 1::bigint as steps,
                count(*)::double as ranks, max(wall_us) / 1e3 as wall_max_ms, {", ".join(figures)}
            from ({steady}) group by attempt, step
        """
    # The step rides in the low bits of its time, which is quicker than arg_max.
    bits = (width - 1).bit_length()
    slowest = f"max(wall_us * {width} + (step & {width - 1}))"
    steps = "max(step) - min(step) + 1"
    if any(a.steps != a.last - a.first + 1 for a in plan.attempts):
        pacing = (f"(attempt = {a.attempt} and rank = {a.longest_rank})" for a in plan.attempts)
        steps = f"greatest(1, count(*) filter ({' or '.join(pacing)}))"
    shifts, bins = [], 0
    for a in plan.attempts:
        shifts.append(f"when {a.attempt} then {bins - a.first // width}")
        bins += a.last // width - a.first // width + 1
    shift = (
        f"case attempt {' '.join(shifts)} end" if shifts[1:] else -(plan.attempts[0].first >> bits)
    )
    key = f"(step >> {bits}) + {shift}"
    return f"""
        select {figure("max", "attempt")} as attempt, min(step) as step,
            min(step) + (({slowest} - min(step)) & {width - 1}) as slowest_step,
            {steps} as steps, count(*) / ({steps}) as ranks,
            ({slowest} >> {bits}) / 1e3 as wall_max_ms, {", ".join(figures)}
        from ({steady}) group by ({key})::{"usmallint" if bins <= 2**16 else "bigint"}
    """


def _cells(plan: Plan, constant: Mapping[str, str], steady: str) -> str:
    chosen = "true"
    if plan.sampled < 1:
        # Multiples of the golden ratio spread evenly, where every nth step would beat against
        # anything periodic.
        chosen = f"((step & {2**24 - 1}) * 10368889) & {2**24 - 1} < {int(plan.sampled * 2**24)}"
    timings = (f"{constant.get(f'{t}_us', f'{t}_us')} / 1e3 as {t}_ms" for t in TIMINGS)
    return f"""
        select attempt, step, rank, {", ".join(timings)}, ({_OWN}) / 1e3 as own_ms,
            samples, tokens, rss_bytes, gpu_allocated_bytes
        from ({steady}) where {chosen}
    """


def _histograms(plan: Plan, rows: Rows) -> str:
    """Buckets of 1 µs up to 33 ms, of 128 µs up to 2 s, and then of 0.4%: 16 bits in all."""
    bucket = """(case
        when us < 32768 then greatest(us, 0) when us < 2097152 then 32768 + (us >> 7)
        else 49152 + (ln(us) * 250)::bigint end)::usmallint"""
    middle = """case
        when bucket < 32768 then bucket when bucket < 49152 then (bucket - 32768) * 128.0 + 63.5
        else exp((bucket - 49152) / 250) end"""
    varying = [name for name in ("wall", *plan.measured) if name not in plan.absent]
    # Counting all rows and taking away the few that are not steady spares each pass a filter.
    counts = [
        f"""select '{name}' as timing, {bucket} as bucket, count(*) as n
        from (select {name}_us as us from ({rows.steps})) where us is not null group by bucket"""
        for name in varying
    ]
    counts.append(f"""
        select timing, {bucket} as bucket, -count(*) from (
            select {", ".join(f"{name}_us as {name}" for name in varying)}
            from ({rows.steps}) where {rows.warmup} or not {rows.ok}
        ) unpivot (us for timing in ({", ".join(varying)})) group by timing, bucket
    """)
    return f"""
        select timing, ({middle})::double / 1e3 as ms, rows from (
            select timing, bucket::bigint as bucket, sum(n)::bigint as rows
            from ({" union all ".join(counts)}) group by all having rows > 0
        )
    """


def concat(parts: Sequence[Frames], name: str) -> pl.DataFrame:
    return pl.concat([part[name] for part in parts], rechunk=True)


def merged_totals(parts: Sequence[Frames]) -> pl.DataFrame:
    sums = concat(parts, "totals")
    if len(parts) == 1:
        return sums
    keys = ("attempt", "rank", "ok", "warmup", "raised")

    def merge(name: str) -> pl.Expr:
        column = pl.col(name)
        if name.startswith(("min_", "max_")):
            return column.min() if name.startswith("min_") else column.max()
        return sum_or_null(name)

    return sums.group_by(keys).agg(merge(name) for name in sums.columns if name not in keys)


def sum_or_null(name: str) -> pl.Expr:
    """A sum that is null, as in SQL, where nothing was measured."""
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name)
