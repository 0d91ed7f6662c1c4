"""Builds a run's Aggregates from the reductions of its steps and from its smaller tables."""

from collections.abc import Callable, Sequence
from functools import partial

import duckdb
import polars as pl

from traceml.analyzer import reduce
from traceml.analyzer.aggregates import Aggregates, RankState
from traceml.analyzer.reduce import Frames, Mapper, Plan, concat, frame, sum_or_null
from traceml.analyzer.states import last_launch, missing_ranks
from traceml.analyzer.steprange import StepRange
from traceml.analyzer.tables import OpenRun
from traceml.trace.schema import TABLES, TIMINGS

_SYSTEM_ROWS = 100_000
_EVENT_ROWS = 5_000


def collect(
    connection: duckdb.DuckDBPyConnection,
    run: OpenRun,
    steps: StepRange,
    mapper: Mapper,
    advance: Callable[[float], None],
) -> Aggregates:
    sums = reduce.merged_totals(mapper(reduce.totals, 1))
    advance(0.3)
    plan = Plan.of(sums)
    parts = mapper(partial(reduce.details, plan), plan.width)
    advance(0.9)
    ranks = _ranks(sums, run.states)
    steady_rows = int(ranks["steps"].sum())
    series = concat(parts, "series").sort("attempt", "step")
    cells = concat(parts, "cells").sort("attempt", "step", "rank")
    launch = last_launch(run.store)
    return Aggregates(
        series=series,
        width=plan.width,
        detail=concat(parts, "detail").sort("attempt", "step") if plan.detail_from else series,
        cells=cells,
        ranks=ranks,
        histograms=_histograms(parts, plan, cells, steady_rows),
        warmup=_warmup(parts),
        user_phases=_user_phases(parts, steady_rows),
        stacks=_stacks(parts),
        system=_system(connection, run, steps, plan.last_step),
        layers=_layers(connection, run, steps),
        events=frame(
            connection,
            f"""select * exclude (time_us) from ({run.rows("events")}) where {steps.condition}
            order by attempt, step, rank, time_us limit {_EVENT_ROWS}""",
        ),
        environment=_environment(connection, run),
        states=run.states,
        missing_ranks=missing_ranks(run.states),
        exit_code=launch.exit_code if launch else None,
    )


def _ranks(sums: pl.DataFrame, states: Sequence[RankState]) -> pl.DataFrame:
    keys = ("attempt", "rank")
    peaks = {
        "rss_peak_bytes": "rss_bytes",
        "gpu_reserved_peak_bytes": "gpu_reserved_bytes",
        "gpu_alloc_retries": "gpu_alloc_retries",
    }
    everything = sums.lazy().group_by(keys)
    overall = everything.agg(
        pl.sum("rows"),
        errors=pl.col("rows").filter("raised").sum(),
        first_step=pl.min("min_step"),
        last_step=pl.max("max_step"),
        start_us=pl.min("min_start_us"),
        total_ms=pl.sum("wall_us") / 1e3,
        warmup_ms=pl.col("wall_us").filter("warmup").sum() / 1e3,
        gpu_peak_bytes=pl.max_horizontal("max_gpu_peak_bytes", "max_gpu_allocated_bytes").max(),
        **{name: pl.max(f"max_{column}") for name, column in peaks.items()},
        **{f"{t}_max_ms": pl.max(f"max_{t}_us") / 1e3 for t in TIMINGS},
    )
    steady = (
        sums.lazy()
        .filter("ok", ~pl.col("warmup"))
        .select(
            *(*keys, "device_rows", "batches", "samples", "tokens"),
            steps="rows",
            own_ms=(pl.col("wall_us") - pl.col("sync_us").fill_null(0)) / pl.col("rows") / 1e3,
            **{f"{t}_ms": pl.col(f"{t}_us") / pl.col("rows") / 1e3 for t in TIMINGS},
        )
    )
    places = pl.LazyFrame(
        [(s.info.attempt, s.info.rank, s.info.host, s.info.group) for s in states],
        schema={"attempt": pl.Int32, "rank": pl.Int32, "host": pl.String, "group": pl.String},
        orient="row",
    )
    joined = overall.join(steady, on=keys, how="left").join(places, on=keys, how="left")
    return joined.with_columns(pl.col("steps", "device_rows").fill_null(0)).sort(keys).collect()


def _histograms(
    parts: Sequence[Frames], plan: Plan, cells: pl.DataFrame, steady_rows: int
) -> pl.DataFrame:
    varying = [name for name in ("wall", *plan.measured) if name not in plan.absent]
    if "histograms" in parts[0]:
        counted = concat(parts, "histograms")
    else:
        values = cells.select(pl.col(f"{name}_ms").alias(name) for name in varying)
        counted = values.unpivot(variable_name="timing", value_name="ms").drop_nulls()
        counted = counted.with_columns(rows=pl.lit(1, pl.Int64))
    zeros = [(name, 0.0, steady_rows) for name in plan.absent]
    both = pl.concat([counted, pl.DataFrame(zeros, schema=counted.schema, orient="row")])
    return both.group_by("timing", "ms").agg(pl.sum("rows")).sort("timing", "ms")


def _warmup(parts: Sequence[Frames]) -> pl.DataFrame:
    if "warmup" in parts[0]:
        return concat(parts, "warmup").sort("attempt", "step")
    return parts[0]["series"].select("attempt", "step", *(f"{t}_ms" for t in TIMINGS)).clear()


def _user_phases(parts: Sequence[Frames], steady_rows: int) -> pl.DataFrame:
    if "phases" not in parts[0] or not steady_rows:
        return pl.DataFrame(schema={"phase": pl.String, "ms": pl.Float64})
    sums = concat(parts, "phases").drop_nulls()
    clock = "device" if "device" in sums["clock"] else "host"
    means = sums.filter(clock=clock).group_by("phase").agg(ms=pl.sum("us") / steady_rows / 1e3)
    return means.sort("ms", "phase", descending=[True, False])


def _stacks(parts: Sequence[Frames]) -> pl.DataFrame:
    keys = {"attempt": pl.Int32, "rank": pl.Int32, "phase": pl.String, "location": pl.String}
    if "stacks" not in parts[0]:
        return pl.DataFrame(schema={**keys, "ms": pl.Float64, "samples": pl.Int64})
    sums = concat(parts, "stacks").group_by(*keys).agg(sum_or_null("us") / 1e3, pl.sum("samples"))
    return sums.rename({"us": "ms"}).sort(-pl.col("ms"), *keys)


def _system(
    connection: duckdb.DuckDBPyConnection, run: OpenRun, steps: StepRange, last_step: int
) -> pl.DataFrame:
    stretches = min(2_000, max(20, _SYSTEM_ROWS // max(1, len(run.states))))
    readings = [
        f"max({name}) as {name}" if kind == "string" else f"avg({name}) as {name}"
        for name, kind in list(TABLES["system"].items())[4:]
    ]
    samples = f"from ({run.rows('system')}) where {steps.condition}"
    return frame(
        connection,
        f"""
        select attempt, rank, avg(time_us - first_us) / 1e6 as time_s, max(step) as step,
            bool_and(coalesce(not {run.warming} and step <= {last_step}, false)) as steady,
            {", ".join(readings)}
        from ({samples}) join (
            select attempt, rank, min(time_us) as first_us, count(*) as n,
                (max(time_us) - min(time_us)) // {stretches} + 1 as stretch_us
            from ({samples}) group by all
        ) using (attempt, rank)
        group by attempt, rank, (time_us - first_us) // if(n > {stretches}, stretch_us, 1)
        order by attempt, rank, time_s
        """,
    )


def _layers(connection: duckdb.DuckDBPyConnection, run: OpenRun, steps: StepRange) -> pl.DataFrame:
    def latest(name: str) -> str:
        return f"coalesce(arg_max({name}, (attempt, step, -rank)), 0) as {name}"

    def timed(name: str) -> str:
        return f"avg({name}_us) / 1e3 as {name}_ms"

    return frame(
        connection,
        f"""
        select layer, max(kind) as kind, {timed("forward")}, {timed("backward")},
            {latest("parameter_bytes")}, {latest("optimizer_bytes")},
            coalesce(max(activation_bytes), 0) as activation_peak_bytes,
            coalesce(max(gradient_bytes), 0) as gradient_peak_bytes,
            {latest("activation_bytes")}, {latest("gradient_bytes")}
        from ({run.rows("layers")}) where {steps.condition} and layer is not null
        group by layer order by layer
        """,
    )


def _environment(connection: duckdb.DuckDBPyConnection, run: OpenRun) -> dict[str, str]:
    if not run.has("environment"):
        return {}
    owners = [s.span[:2] for s in run.store.segments["environment"] if s.span]
    owners += [span[:2] for span in run.store.journals]
    owner = min(owners, key=lambda key: (-key[0], key[1]), default=None)
    settings = connection.execute(f"""
        select key, max(value) from (
            from ({run.rows("environment", owner)})
            qualify rank() over (order by attempt desc, rank) = 1
        ) where key is not null and value is not null group by key order by key
    """)
    return dict(settings.fetchall())
