"""From a run directory to its one result: views, then aggregates, then findings."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from traceml.analyzer.aggregates.frames import Aggregates
from traceml.analyzer.aggregates.queries import Mapper, Results, query
from traceml.analyzer.aggregates.scan import reducible
from traceml.analyzer.progress import progress
from traceml.analyzer.result import Summary
from traceml.analyzer.storage.interrupts import interruptibly
from traceml.analyzer.storage.step_range import StepRange
from traceml.analyzer.storage.tables import OpenRun
from traceml.analyzer.views.database import MEMORY_LIMIT, Database
from traceml.errors import TraceMLError

if TYPE_CHECKING:
    from traceml.analyzer.thresholds import Thresholds

_CONCLUDE = "traceml.analyzer.summary.assemble"
_POLL_S = 0.5


@dataclass(frozen=True)
class Analysis:
    summary: Summary
    aggregates: Aggregates


def analyze(
    path: str | os.PathLike[str],
    *,
    steps: str | None = None,
    thresholds: "Thresholds | None" = None,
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
    thresholds: "Thresholds | None" = None,
    last: int | None = None,
    ray: str | None = None,
) -> Analysis:
    def work() -> tuple[StepRange, Results]:
        connection, run = database.cursor(), database.runs[0]
        steps = database.steps if last is None else _newest(connection, run, last)
        connection.execute(f"set memory_limit = '{MEMORY_LIMIT}'")
        try:
            with _tracked(run, advance), _mapper(ray, connection, run, steps) as mapper:
                queries = partial(query, connection, run, steps, mapper)
                # Only the main thread's wait for Ray's tasks can be interrupted.
                return steps, queries() if ray else interruptibly(connection, queries)
        finally:
            database.connection.execute("reset memory_limit")

    with progress("Analyzing") if last is None else nullcontext(lambda _: None) as advance:
        try:
            with _importing(_CONCLUDE):
                steps, results = database.attempt(work)
        except duckdb.Error as error:
            raise TraceMLError(f"Cannot analyze this run: {error}") from error
        from traceml.analyzer.summary.assemble import conclude

        return Analysis(*conclude(database.runs[0], steps, results, thresholds))


@contextmanager
def _importing(module: str) -> Iterator[None]:
    """Import Polars and the rules meanwhile. For a small run that takes as long as the queries."""
    if module in sys.modules:
        yield
        return
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(usual_s / 50)  # or each query waits that long, several times, to return
    thread = threading.Thread(target=import_module, args=(module,))
    thread.start()
    try:
        yield
    finally:
        thread.join()
        sys.setswitchinterval(usual_s)


@contextmanager
def _tracked(run: OpenRun, advance: Callable[[float], None]) -> Iterator[None]:
    """Pass on how much of the run's files has been read, where the system counts that.

    DuckDB's own estimate for the main query stays below a tenth until the end.
    """
    size = sum(segment.size for segments in run.store.segments.values() for segment in segments)
    before = _bytes_read()
    done = threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_S):
            advance(0.95 * min(1, (_bytes_read() - before) / max(1, size)))

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _bytes_read() -> int:
    try:
        return int(Path("/proc/self/io").read_text().split()[1])
    except OSError:
        return 0


def _mapper(
    ray: str | None, connection: duckdb.DuckDBPyConnection, run: OpenRun, steps: StepRange
) -> AbstractContextManager[Mapper]:
    if ray is None:
        rows = reducible(run, steps)
        return nullcontext(lambda reduction, width: [reduction(connection, rows)])
    from traceml.analyzer.aggregates.cluster import ray_mapper

    return ray_mapper(ray, connection, run, steps)


def _newest(connection: duckdb.DuckDBPyConnection, run: OpenRun, count: int) -> StepRange:
    found = connection.execute(f"select max(step) from ({run.rows('steps')})").fetchall()[0][0]
    return StepRange(found + 1 - count) if found is not None and found >= count else StepRange()
