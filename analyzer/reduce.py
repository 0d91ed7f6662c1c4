"""Reduces rows of steps to sums, extremes and samples that can be merged across ranges of steps.

Sums are of integer microseconds, so the result is the same however the rows are split. There are
two rounds: totals per rank, which tell how large the run is, and then the rest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import polars as pl

from traceml.trace.schema import PHASES, TIMINGS

SERIES_ROWS = 2**17
CELL_ROWS = 2**19
# In a large run a histogram's buckets are this wide, relative to their value. A percentile is
# then within half of it.
BUCKET_WIDTH = 0.005
_STACK_ROWS = 50_000

_STEADY = "status = 'ok' and not warmup"
_OWN = "wall_us - coalesce(sync_us, 0)"
_GPU_TIMES = ("gpu_busy", "gpu_idle", "gpu_exposed_comm")
_MEMORY = ("rss_bytes", "gpu_allocated_bytes", "gpu_reserved_bytes")

Frames = dict[str, pl.DataFrame]


@dataclass(frozen=True)
class Rows:
    """Queries for the rows to reduce. A table with no rows has None."""

    steps: str
    phases: str | None
    stacks: str | None
    warming: str  # the condition for warm-up, for tables with no such column


# Runs a reduction over every range of steps: here, or on a cluster.
Mapper = Callable[[Callable[[duckdb.DuckDBPyConnection, Rows], Frames], int], list[Frames]]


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


def _sum(value: str, name: str, only: str = "") -> str:
    return f"(sum({value}) {only and f'filter ({only})'})::bigint as {name}"


def totals(connection: duckdb.DuckDBPyConnection, rows: Rows) -> Frames:
    """Per attempt, rank, status and warm-up. Grouping by these is quicker than filtering sums."""
    summed = [*(f"{name}_us" for name in TIMINGS), "samples", "tokens", "batches"]
    greatest = [
        *(f"{name}_us" for name in (*TIMINGS, *_GPU_TIMES)),
        *(*_MEMORY, "gpu_peak_bytes", "gpu_alloc_retries", "step"),
        *("caught_up_forward", "caught_up_backward", "epoch_start"),
    ]
    query = f"""
        select attempt, rank, status = 'ok' as ok, warmup, count(*) as rows,
            count_if(clock = 'device')::bigint as device_rows,
            min(step) as min_step, min(start_us) as min_start_us,
            {", ".join(_sum(name, name) for name in summed)},
            {", ".join(f"max({name}) as max_{name}" for name in greatest)}
        from ({rows.steps})
        where attempt is not null and rank is not null and step is not null and wall_us is not null
        group by all
    """
    return {"totals": frame(connection, query)}


@dataclass(frozen=True)
class Plan:
    """How to bound the second round, decided from the first."""

    width: int  # steps per row of the series
    detail_from: tuple[int, int] | None  # (attempt, step), where the series is not detail enough
    sample_one_in: int  # steps per step in the cells
    ends: tuple[int, ...]  # first and last steady steps, which the cells always hold
    pacers: dict[int, int]  # attempt -> the rank with most steady steps
    warmup_until: int | None  # the last warm-up step
    constant: dict[str, str]  # column -> the one value that it has; these are not read again

    @staticmethod
    def of(sums: pl.DataFrame) -> "Plan":
        steady = sums.filter("ok", ~pl.col("warmup"))
        attempts = (
            steady.sort("rows", "rank", descending=[True, False])
            .group_by("attempt", maintain_order=True)
            .agg(pl.first("rank", "rows"), pl.min("min_step"), pl.max("max_step"))
            .sort("attempt")
            .rows()
        )
        width, detail_from = 1, None
        if sum(rows for _, _, rows, _, _ in attempts) > SERIES_ROWS:
            span = sum(last - first + 1 for *_, first, last in attempts)
            width = math.ceil(span / SERIES_ROWS)
            attempt, _, rows, first, last = max(attempts, key=lambda row: (row[2], row[0]))
            detail_from = (attempt, last + 1 - math.ceil(SERIES_ROWS * (last - first + 1) / rows))
        constant = {}
        for name, greatest in steady.max().row(0, named=True).items():
            column = name.removeprefix("max_")
            if greatest is None and (name.startswith("max_") or name in ("samples", "tokens")):
                constant[column] = "null::boolean" if _is_flag(column) else "null::bigint"
            elif name.startswith("max_") and column.endswith("_us") and greatest == 0:
                constant[column] = "0::bigint"
        constant.pop("step", None)
        return Plan(
            width=width,
            detail_from=detail_from,
            sample_one_in=max(1, math.ceil(steady["rows"].sum() / CELL_ROWS)),
            ends=tuple(sorted({step for row in attempts for step in row[3:]})),
            pacers={row[0]: row[1] for row in attempts},
            warmup_until=sums.filter("warmup").select(pl.max("max_step")).item(),
            constant=constant,
        )


def _is_flag(column: str) -> bool:
    return column.startswith("caught_up") or column == "epoch_start"


def details(plan: Plan, connection: duckdb.DuckDBPyConnection, rows: Rows) -> Frames:
    fixed = ", ".join(f"{value} as {name}" for name, value in plan.constant.items())
    steady = f"""
        select * {fixed and f"replace ({fixed})"} from ({rows.steps})
        where {_STEADY} and wall_us is not null and step is not null
    """
    if plan.sample_one_in == 1:
        connection.execute(f"create or replace temporary table steady as {steady}")
        steady = "from steady"
    queries = {
        "series": _series(plan, steady, plan.width),
        "cells": _cells(plan, steady),
        "histograms": _histograms(plan, steady),
        "warmup": f"""
            select attempt, step, {", ".join(f"avg({t}_us) / 1e3 as {t}_ms" for t in TIMINGS)}
            from ({rows.steps})
            where warmup and status = 'ok' and step <= {plan.warmup_until or 0}
            group by all order by all limit {SERIES_ROWS}
        """,
    }
    if plan.detail_from:
        attempt, step = plan.detail_from
        last = f"from ({steady}) where attempt = {attempt} and step >= {step}"
        queries["detail"] = _series(plan, last, 1)
    if rows.phases:
        queries["phases"] = f"""
            select phase, clock, {_sum("us", "us")} from ({rows.phases})
            where not {rows.warming} group by all
        """
    if rows.stacks:
        queries["stacks"] = f"""
            select attempt, rank, phase, location, {_sum("us", "us")}, count(*) as samples
            from ({rows.stacks})
            where not {rows.warming} and step <= {max(plan.ends, default=-1)}
            group by all order by us desc, attempt, rank, phase, location limit {_STACK_ROWS}
        """
    return {name: frame(connection, query) for name, query in queries.items()}


def _series(plan: Plan, steady: str, width: int) -> str:
    def figure(function: str, column: str, name: str, scale: str = "") -> str:
        if column in plan.constant:
            value = plan.constant[column]
        else:
            value = f"{function}({column}{'::int' if _is_flag(column) else ''})"
        kind = "::boolean" if name == "epoch_start" else "::double" if function == "avg" else ""
        return f"{value}{kind}{scale} as {name}"

    figures = [
        *(figure("avg", f"{t}_us", f"{t}_ms", " / 1e3") for t in (*TIMINGS, *_GPU_TIMES)),
        *(figure("max", f"{t}_us", f"{t}_max_ms", " / 1e3") for t in TIMINGS),
        f"max({_OWN}) / 1e3 as own_max_ms",
        figure("min", "sync_us", "sync_min_ms", " / 1e3"),
        *(figure("max", name, name) for name in (*_MEMORY, "epoch_start")),
        *(
            figure("avg", name, name)
            for name in ("samples", "tokens", "caught_up_forward", "caught_up_backward")
        ),
    ]
    if width == 1:
        keys = "step, step as slowest_step, 1::bigint as steps, count(*)::double as ranks"
        groups = "attempt, step"
    else:
        pacing = " or ".join(f"(attempt = {a} and rank = {r})" for a, r in plan.pacers.items())
        keys = f"""
            min(step) as step, arg_max(step, wall_us::hugeint * {2**63} - step) as slowest_step,
            greatest(1, count_if({pacing}))::bigint as steps, count(*) / steps as ranks
        """
        groups = f"attempt, step // {width}"
    return f"select attempt, {keys}, {', '.join(figures)} from ({steady}) group by {groups}"


def _cells(plan: Plan, steady: str) -> str:
    chosen = "true"
    if plan.sample_one_in > 1:
        # A hash, because every nth step would beat against anything periodic.
        ends = ", ".join(map(str, plan.ends))
        chosen = f"hash(step) % {plan.sample_one_in} = 0 or step in ({ends})"
    return f"""
        select attempt, step, rank, {", ".join(f"{t}_us / 1e3 as {t}_ms" for t in TIMINGS)},
            ({_OWN}) / 1e3 as own_ms, samples, tokens, rss_bytes, gpu_allocated_bytes
        from ({steady}) where {chosen}
    """


def _histograms(plan: Plan, steady: str) -> str:
    bucket = "us::double"
    if plan.sample_one_in > 1:
        ratio = math.log1p(BUCKET_WIDTH)
        bucket = f"if(us <= 0, 0, exp(round(ln(greatest(us, 1)) / {ratio}) * {ratio}))"
    varying = [name for name in PHASES if f"{name}_us" not in plan.constant]
    return " union all ".join(
        f"""
        select '{name}' as timing, {bucket} / 1e3 as ms, {_sum("n", "rows")}
        from (select {name}_us as us, count(*) as n from ({steady}) group by all)
        where us is not null group by all
        """
        for name in ("wall", *varying)
    )


def concat(parts: Sequence[Frames], name: str) -> pl.DataFrame:
    return pl.concat([part[name] for part in parts], rechunk=True)


def merged_totals(parts: Sequence[Frames]) -> pl.DataFrame:
    sums = concat(parts, "totals")
    if len(parts) == 1:
        return sums
    keys = ("attempt", "rank", "ok", "warmup")

    def merge(name: str) -> pl.Expr:
        column = pl.col(name)
        if name.startswith(("min_", "max_")):
            return column.min() if name.startswith("min_") else column.max()
        return sum_or_null(name)

    return sums.group_by(keys).agg(merge(name) for name in sums.columns if name not in keys)


def sum_or_null(name: str) -> pl.Expr:
    """A sum that is null, as in SQL, where nothing was measured."""
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name)
