"""From a run directory to its one result: views, then aggregates, then findings."""

import dataclasses
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import duckdb
import polars as pl

from traceml.analyzer import gaps, summarize
from traceml.analyzer.aggregates import Aggregates
from traceml.analyzer.collect import collect
from traceml.analyzer.database import Database
from traceml.analyzer.diagnoses import diagnose
from traceml.analyzer.diagnoses.thresholds import Thresholds
from traceml.analyzer.layers import summarize_layers
from traceml.analyzer.reduce import CELL_ROWS, MEMORY_LIMIT, PERCENTILE_ERROR, Mapper
from traceml.analyzer.render.plain import plural
from traceml.analyzer.render.terminal import progress
from traceml.analyzer.result import SCHEMA_VERSION, RunInfo, Summary
from traceml.analyzer.scan import reducible
from traceml.analyzer.states import run_state
from traceml.analyzer.steprange import StepRange
from traceml.analyzer.tables import OpenRun
from traceml.errors import TraceMLError

# Far finer than any measurement, and coarser than the noise of summing floats in another order.
_SIGNIFICANT_DIGITS = 9

_DEFAULT_THRESHOLDS = Thresholds()


@dataclass(frozen=True)
class Analysis:
    summary: Summary
    aggregates: Aggregates


def analyze(
    path: str | os.PathLike[str],
    *,
    steps: str | None = None,
    thresholds: Thresholds = _DEFAULT_THRESHOLDS,
    last: int | None = None,
    ray: str | None = None,
) -> Analysis:
    """Analyze a run, or anything that can be imported.

    `steps` is a range, "A:B". `last` keeps only that many of the newest steps, at a cost that does
    not grow with the run. `ray` is the address of a cluster that reduces the steps.
    """
    database = Database([path], StepRange.parse(steps), live=last is not None)
    return analyze_database(database, thresholds=thresholds, last=last, ray=ray)


def analyze_database(
    database: Database,
    *,
    thresholds: Thresholds = _DEFAULT_THRESHOLDS,
    last: int | None = None,
    ray: str | None = None,
) -> Analysis:
    def work() -> tuple[StepRange, Aggregates]:
        connection, run = database.connection, database.runs[0]
        steps = database.steps if last is None else _newest(connection, run, last)
        connection.execute(f"set memory_limit = '{MEMORY_LIMIT}'")
        try:
            with _mapper(ray, connection, run, steps) as mapper:
                return steps, collect(connection, run, steps, mapper, advance)
        finally:
            connection.execute("reset memory_limit")

    with progress("Analyzing") if last is None else nullcontext(lambda _: None) as advance:
        try:
            steps, aggregates = database.attempt(work)
        except duckdb.Error as error:
            raise TraceMLError(f"Cannot analyze this run: {error}") from error
        summary = _summary(database.runs[0], steps, aggregates, thresholds)
    return Analysis(_rounded(summary), aggregates)


def _mapper(
    ray: str | None, connection: duckdb.DuckDBPyConnection, run: OpenRun, steps: StepRange
) -> AbstractContextManager[Mapper]:
    if ray is None:
        rows = reducible(run, steps)
        return nullcontext(lambda reduction, _: [reduction(connection, rows)])
    from traceml.analyzer.cluster import ray_mapper

    return ray_mapper(ray, connection, run, steps)


def _newest(connection: duckdb.DuckDBPyConnection, run: OpenRun, count: int) -> StepRange:
    found = connection.execute(f"select max(step) from ({run.rows('steps')})").fetchall()[0][0]
    return StepRange(found + 1 - count) if found is not None and found >= count else StepRange()


def _summary(
    run: OpenRun, steps: StepRange, aggregates: Aggregates, thresholds: Thresholds
) -> Summary:
    whole = steps == StepRange()
    diagnosis = diagnose(aggregates, thresholds)
    step_time = summarize.step_time(aggregates, diagnosis.step_time)
    ranks = summarize.ranks(aggregates, step_time.p50_ms)
    losses = gaps.losses(run.store, aggregates, whole and not run.store.trimmed)
    rows, device_rows = aggregates.ranks.select(pl.sum("steps", "device_rows")).row(0)
    clock = "device" if device_rows == rows else "mixed" if device_rows else "host"
    sources = [state.info.source for state in run.states if state.info.source != "unknown"]
    return Summary(
        schema=SCHEMA_VERSION,
        run=RunInfo(
            name=run.store.name,
            state=run_state(run.store, run.states),
            ranks=ranks.count,
            steps=_finished_steps(aggregates),
            wall_s=sum(entry.seconds for entry in diagnosis.ledger),
            attempts=len({state.info.attempt for state in run.states}),
            source=sources[-1] if sources else "unknown",
            clock=clock if rows else None,
            warmup_steps=len(aggregates.warmup),
            complete=not losses,
            step_range=None if whole else f"{steps.start or 0}:{steps.stop or ''}",
        ),
        verdict=diagnosis.findings[0],
        findings=diagnosis.findings,
        step_time=step_time,
        ranks=ranks,
        memory=summarize.memory(aggregates),
        system=summarize.system(aggregates),
        gpu=summarize.gpu(aggregates),
        ledger=diagnosis.ledger,
        locations=summarize.locations(aggregates, step_time),
        layers=summarize_layers(aggregates.layers),
        environment=aggregates.environment,
        notes=(*losses, *gaps.remarks(run.store, aggregates), *_method_notes(aggregates)),
    )


def _finished_steps(aggregates: Aggregates) -> int:
    longest = aggregates.ranks.group_by("attempt").agg((pl.col("rows") - pl.col("errors")).max())
    # The ranks of a step table need not share their steps.
    distinct = aggregates.series["steps"].sum() + len(aggregates.warmup)
    return int(max(longest["rows"].sum(), distinct))


def _method_notes(aggregates: Aggregates) -> list[str]:
    notes = []
    if errors := int(aggregates.ranks["errors"].sum()):
        notes.append(f"The figures leave out {plural(errors, 'step')} that raised an exception.")
    if aggregates.ranks["steps"].sum() > CELL_ROWS:
        notes.append(f"In a run this large, percentiles are within {PERCENTILE_ERROR:.1%}.")
    if aggregates.width > 1:
        notes.append(f"Trends are taken from means of {aggregates.width:,} steps.")
    return notes


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
    if isinstance(value, tuple):
        return tuple(map(_rounded, value))
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**_rounded(vars(value)))
    return value
