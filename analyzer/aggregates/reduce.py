"""Reduces rows of steps to sums, extremes and samples that can be merged across ranges of steps.

Sums are of whole microseconds, so the result is the same however the rows are split. Decoding
Parquet costs more than any one aggregate, so a single query feeds them all from one reading.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import duckdb

from traceml.analyzer.aggregates.held import Held, together
from traceml.analyzer.aggregates.plan import SERIES_ROWS, Plan
from traceml.analyzer.aggregates.scan import Rows
from traceml.format.schema import PHASES, TIMINGS

# How far a percentile of a run with more than CELL_ROWS rows may be from the exact one.
PERCENTILE_ERROR = 0.002

_GPU_TIMES = ("gpu_busy", "gpu_idle", "gpu_exposed_comm")
_AVERAGED = ("samples", "tokens", "caught_up_forward", "caught_up_backward")
_MEMORY = ("rss_bytes", "gpu_allocated_bytes", "gpu_reserved_bytes")
_READ = (
    *("attempt", "rank", "step", "start_us", "batches", "epoch_start"),
    *(f"{name}_us" for name in (*TIMINGS, *_GPU_TIMES)),
    *(*_AVERAGED, *_MEMORY, "gpu_peak_bytes", "gpu_alloc_retries"),
)
# The bits of `kind`, which is 0 for a steady row: one small key in place of three.
_WARMUP, _RAISED, _PENDING = 1, 2, 4
_STEADY = "from recorded where kind = 0"

_Figure = Callable[[str, str], str]


def _figure(constant: Mapping[str, str], function: str, column: str) -> str:
    """SQL for the value, sum, avg, min or max of a column.

    Doubles are quicker to sum than DuckDB's 128-bit integers, and exact up to 285 years of
    microseconds. A phase's mean counts NULL as 0, because a table may leave it blank in some rows.
    """
    value = constant.get(column)
    if function == "value":
        return value or column
    if function in ("min", "max"):
        return value or f"{function}({column})"
    if function == "sum":
        return f"({value}::double * count(*))" if value else f"sum({column}::double)"
    if value:
        return f"{value}::double"
    if column.removesuffix("_us") in TIMINGS:
        return f"(sum({column}::double) / count(*))"
    return f"avg({column}::double)"


def reduce_steps(plan: Plan, connection: duckdb.DuckDBPyConnection, rows: Rows) -> dict[str, Held]:
    figure = partial(_figure, rows.constant)
    queries = {
        "totals": _totals(figure, rows),
        "series": _series(plan, figure, _STEADY, plan.width),
        "cells": _cells(plan, figure),
        "warmup": _warmup(figure),
    }
    if plan.sampled < 1 and (varying := [t for t in TIMINGS if f"{t}_us" not in rows.constant]):
        queries["histograms"] = _histograms(varying)  # otherwise the cells hold every value
    if plan.detail_from:
        attempt, step = plan.detail_from
        last = f"{_STEADY} and {figure('value', 'attempt')} = {attempt} and step >= {step}"
        queries["detail"] = _series(plan, figure, last, 1)
    flags = {_WARMUP: rows.warmup, _RAISED: rows.raised, _PENDING: rows.pending}
    kind = " + ".join(f"{flag}::tinyint * {bit}::tinyint" for bit, flag in flags.items())
    columns = [name for name in (*_READ, "clock") if name not in rows.constant]
    recorded = f"select {', '.join(columns)}, {kind} as kind from ({rows.steps})"
    return together(connection, recorded, queries, large=plan.sampled < 1)


def _totals(figure: _Figure, rows: Rows) -> str:
    """Per attempt, rank, status and warm-up. Grouping by these is quicker than filtering sums."""
    summed = [*(f"{name}_us" for name in TIMINGS), "samples", "tokens", "batches"]
    greatest = [f"{name}_us" for name in TIMINGS]
    greatest += [*_MEMORY, "gpu_peak_bytes", "gpu_alloc_retries", "step"]
    device_rows = "count(*) filter (clock = 'device')"
    if clock := rows.constant.get("clock"):
        device_rows = f"if({clock} = 'device', count(*), 0)"
    return f"""
        select {_keys(figure, "attempt", "rank")}, kind < {_RAISED} as ok,
            kind & {_WARMUP} > 0 as warmup, kind & {_RAISED} > 0 as raised,
            count(*) as rows, {device_rows} as device_rows,
            min(step) as min_step, {figure("min", "start_us")} as min_start_us,
            {", ".join(f"{figure('sum', name)} as {name}" for name in summed)},
            {", ".join(f"{figure('max', name)} as max_{name}" for name in greatest)}
        from recorded group by {_varying(figure, "attempt", "rank")} kind
    """


def _keys(figure: _Figure, *names: str) -> str:
    return ", ".join(f"{figure('value', name)} as {name}" for name in names)


def _varying(figure: _Figure, *names: str) -> str:
    """The start of a GROUP BY list, without the keys that have one value."""
    return "".join(f"{name}, " for name in names if figure("value", name) == name)


def _own(figure: _Figure) -> str:
    return f"{figure('value', 'wall_us')} - coalesce({figure('value', 'sync_us')}, 0)"


def _warmup(figure: _Figure) -> str:
    means = (f"{figure('avg', f'{t}_us')} / 1e3 as {t}_ms" for t in TIMINGS)
    return f"""
        select {_keys(figure, "attempt")}, step, {", ".join(means)}
        from recorded where kind = {_WARMUP}
        group by {_varying(figure, "attempt")} step order by attempt, step limit {SERIES_ROWS}
    """


def _series(plan: Plan, figure: _Figure, steady: str, width: int) -> str:
    figures = [
        *(f"{figure('avg', f'{t}_us')} / 1e3 as {t}_ms" for t in (*TIMINGS, *_GPU_TIMES)),
        *(f"{figure('max', f'{phase}_us')} / 1e3 as {phase}_max_ms" for phase in PHASES),
        f"max({_own(figure)}) / 1e3 as own_max_ms, {figure('min', 'sync_us')} / 1e3 as sync_min_ms",
        *(f"{figure('max', name)} as {name}" for name in (*_MEMORY, "epoch_start")),
        *(f"{figure('avg', name)} as {name}" for name in _AVERAGED),
    ]
    if width == 1:
        return f"""
            select {_keys(figure, "attempt")}, step, step as slowest_step, 1::bigint as steps,
                count(*)::double as ranks, {figure("max", "wall_us")} / 1e3 as wall_max_ms,
                {", ".join(figures)}
            {steady} group by {_varying(figure, "attempt")} step
        """
    # The step rides in the low bits of its time, which is quicker than arg_max.
    bits = (width - 1).bit_length()
    slowest = f"max({figure('value', 'wall_us')} * {width} + (step & {width - 1}))"
    steps = "max(step) - min(step) + 1"
    attempt, rank = figure("value", "attempt"), figure("value", "rank")
    if any(a.steps != a.last - a.first + 1 for a in plan.attempts):
        pacing = (f"({attempt} = {a.attempt} and {rank} = {a.longest_rank})" for a in plan.attempts)
        steps = f"greatest(1, count(*) filter ({' or '.join(pacing)}))"
    shifts, bins = [], 0
    for a in plan.attempts:
        shifts.append(f"when {a.attempt} then {bins - a.first // width}")
        bins += a.last // width - a.first // width + 1
    shift = f"case {attempt} {' '.join(shifts)} end"
    if len(shifts) == 1:
        shift = str(-(plan.attempts[0].first >> bits))
    key = f"(step >> {bits}) + {shift}"
    return f"""
        select {figure("max", "attempt")} as attempt, min(step) as step,
            min(step) + (({slowest} - min(step)) & {width - 1}) as slowest_step,
            {steps} as steps, count(*) / ({steps}) as ranks,
            ({slowest} >> {bits}) / 1e3 as wall_max_ms, {", ".join(figures)}
        {steady} group by ({key})::{"usmallint" if bins <= 2**16 else "bigint"}
    """


def _cells(plan: Plan, figure: _Figure) -> str:
    chosen = "true"
    if plan.sampled < 1:
        # Multiples of the golden ratio spread evenly, where every nth step would beat against
        # anything periodic.
        chosen = f"((step & {2**24 - 1}) * 10368889) & {2**24 - 1} < {int(plan.sampled * 2**24)}"
    timings = (f"{figure('max', f'{t}_us')} / 1e3 as {t}_ms" for t in TIMINGS)
    others = ("samples", "tokens", "rss_bytes", "gpu_allocated_bytes")
    # Each group is one row. Inserted as they come, the few rows of each batch would take up a
    # block of memory for every column.
    return f"""
        select {_keys(figure, "attempt", "step", "rank")}, {", ".join(timings)},
            max({_own(figure)}) / 1e3 as own_ms,
            {", ".join(f"{figure('max', name)} as {name}" for name in others)}
        {_STEADY} and {chosen} group by {_varying(figure, "attempt", "rank")} step
    """


def _histograms(timings: Sequence[str]) -> str:
    """Buckets of 1 µs up to 33 ms, of 128 µs up to 2 s, and then of 0.4%: 16 bits in all."""
    bucket = """(case
        when us < 32768 then us & 32767 when us < 2097152 then (us >> 7) | 32768
        else 49152 + (ln(us) * 250)::bigint end)::usmallint"""
    middle = """case
        when bucket < 32768 then bucket when bucket < 49152 then (bucket - 32768) * 128.0 + 63.5
        else exp((bucket - 49152) / 250) end"""
    counts = " union all ".join(
        f"""select '{name}' as timing, {bucket} as bucket, count(*) as rows
        from (select {name}_us as us {_STEADY}) group by bucket"""
        for name in timings
    )
    return f"select timing, ({middle})::double / 1e3 as ms, rows from ({counts})"
