"""From a run directory to its one result: views, then aggregates, then the summary."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import duckdb

from traceml.analyzer.aggregates.frames import Aggregates
from traceml.analyzer.aggregates.read import VIEWS, read
from traceml.analyzer.progress import progress
from traceml.analyzer.result import Summary
from traceml.analyzer.storage.interrupts import interruptibly
from traceml.analyzer.storage.step_range import StepRange
from traceml.analyzer.storage.store import Store
from traceml.analyzer.summary.assemble import summarize
from traceml.analyzer.thresholds import Thresholds
from traceml.analyzer.views.database import MEMORY_LIMIT, Database
from traceml.errors import TraceMLError

_POLL_S = 0.5


@dataclass(frozen=True)
class Analysis:
    summary: Summary
    aggregates: Aggregates


def analyze(
    path: str | os.PathLike[str],
    *,
    steps: str | None = None,
    thresholds: Thresholds | None = None,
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
    thresholds: Thresholds | None = None,
    last: int | None = None,
    ray: str | None = None,
) -> Analysis:
    def aggregate() -> Aggregates:
        if last is not None:
            database.keep_newest(last)
        connection = database.cursor()
        connection.execute(f"set memory_limit = '{MEMORY_LIMIT}'")
        try:
            with _tracked(database.runs[0].store, advance):
                return _read(database, connection, ray)
        finally:
            database.connection.execute("reset memory_limit")

    with progress("Analyzing") if last is None else nullcontext(lambda _: None) as advance:
        try:
            aggregates = database.attempt(aggregate)
        except duckdb.Error as error:
            raise TraceMLError(f"Cannot analyze this run: {error}") from error
        store, limits = database.runs[0].store, thresholds or Thresholds()
        return Analysis(summarize(store, database.steps, aggregates, limits), aggregates)


def _read(database: Database, connection: duckdb.DuckDBPyConnection, ray: str | None) -> Aggregates:
    run = database.runs[0]
    if ray is None:
        database.create_views(VIEWS)
        return interruptibly(connection, lambda: read(connection, run, None))
    from traceml.analyzer.aggregates.on_ray import ray_mapper

    # Only the main thread's wait for Ray's tasks can be interrupted, so this stays in it.
    with ray_mapper(ray, database) as mapper:
        return read(connection, run, mapper)


@contextmanager
def _tracked(store: Store, advance: Callable[[float], None]) -> Iterator[None]:
    """Pass on how much of the run's files has been read, where the system counts that.

    DuckDB's own estimate for the main query stays below a tenth until the end.
    """
    size = sum(segment.size for segments in store.segments.values() for segment in segments)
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
