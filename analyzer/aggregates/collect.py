"""Builds a run's Aggregates from the results of its queries, merging the ranges of steps."""

from collections.abc import Sequence

import polars as pl

from traceml.analyzer.aggregates.frames import Aggregates
from traceml.analyzer.aggregates.held import Held
from traceml.analyzer.aggregates.queries import STACK_ROWS, Results
from traceml.analyzer.storage.states import RankState, last_launch, missing_ranks
from traceml.analyzer.storage.tables import OpenRun
from traceml.format.schema import TIMINGS

_Parts = Sequence[dict[str, Held]]


def collect(run: OpenRun, results: Results) -> Aggregates:
    plan, parts = results.plan, results.parts
    ranks = _ranks(_merged_totals(parts), run.states)
    steady_rows = int(ranks["steps"].sum())
    series = _concat(parts, "series").sort("attempt", "step")
    cells = _concat(parts, "cells").sort("attempt", "step", "rank")
    launch = last_launch(run.store)
    return Aggregates(
        series=series,
        width=plan.width,
        detail=_concat(parts, "detail").sort("attempt", "step") if plan.detail_from else series,
        cells=cells,
        ranks=ranks,
        histograms=_histograms(parts, series, cells if plan.sampled == 1 else None, steady_rows),
        warmup=_concat(parts, "warmup").sort("attempt", "step"),
        user_phases=_user_phases(parts, steady_rows),
        stacks=_stacks(parts, ranks),
        system=_concat(parts, "system").sort("attempt", "rank", "time_s"),
        layers=pl.DataFrame(results.layers),
        events=pl.DataFrame(results.events),
        environment=results.environment,
        states=run.states,
        missing_ranks=missing_ranks(run.states),
        exit_code=launch.exit_code if launch else None,
    )


def _concat(parts: _Parts, name: str) -> pl.DataFrame:
    return pl.concat([pl.DataFrame(part[name]) for part in parts], rechunk=True)


def _merged_totals(parts: _Parts) -> pl.DataFrame:
    sums = _concat(parts, "totals")
    if len(parts) == 1:
        return sums
    keys = ("attempt", "rank", "ok", "warmup", "raised")

    def merge(name: str) -> pl.Expr:
        column = pl.col(name)
        if name.startswith(("min_", "max_")):
            return column.min() if name.startswith("min_") else column.max()
        return _sum_or_null(name)

    return sums.group_by(keys).agg(merge(name) for name in sums.columns if name not in keys)


def _sum_or_null(name: str) -> pl.Expr:
    """A sum that is null, as in SQL, where nothing was measured."""
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name)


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
    parts: _Parts, series: pl.DataFrame, all_cells: pl.DataFrame | None, steady_rows: int
) -> pl.DataFrame:
    def values(rows: pl.DataFrame, suffix: str, each: int) -> pl.DataFrame:
        timings = rows.select(pl.col(name + suffix).alias(name) for name in TIMINGS)
        long = timings.unpivot(variable_name="timing", value_name="ms").drop_nulls()
        return long.with_columns(rows=pl.lit(each, pl.Int64))

    if all_cells is not None:
        counted = values(all_cells, "_ms", 1)
    else:
        # A timing that has one value in every row was not counted.
        counted = values(series.head(1), "_max_ms", steady_rows)
        if "histograms" in parts[0]:
            varying = _concat(parts, "histograms").drop_nulls()
            counted = pl.concat([counted.join(varying, on="timing", how="anti"), varying])
    return counted.group_by("timing", "ms").agg(pl.sum("rows")).sort("timing", "ms")


def _user_phases(parts: _Parts, steady_rows: int) -> pl.DataFrame:
    if "phases" not in parts[0] or not steady_rows:
        return pl.DataFrame(schema={"phase": pl.String, "ms": pl.Float64})
    sums = _concat(parts, "phases").drop_nulls()
    clock = "device" if "device" in sums["clock"] else "host"
    means = sums.filter(clock=clock).group_by("phase").agg(ms=pl.sum("us") / steady_rows / 1e3)
    return means.sort("ms", "phase", descending=[True, False])


def _stacks(parts: _Parts, ranks: pl.DataFrame) -> pl.DataFrame:
    keys = {"attempt": pl.Int32, "rank": pl.Int32, "phase": pl.String, "location": pl.String}
    if "stacks" not in parts[0]:
        return pl.DataFrame(schema={**keys, "ms": pl.Float64, "samples": pl.Int64})
    # The samples of a rank whose steps are lost would be charged to the steps of the others.
    stepped = ranks.filter(pl.col("steps") > 0)
    sums = _concat(parts, "stacks").join(stepped, on=("attempt", "rank"), how="semi")
    sums = sums.with_columns(pl.col("us") / 1e3)
    return sums.rename({"us": "ms"}).sort(-pl.col("ms"), *keys).head(STACK_ROWS)
