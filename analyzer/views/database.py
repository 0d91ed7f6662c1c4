"""Puts runs into DuckDB: `stored.<table>` as recorded, and the public views on top."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import duckdb

from traceml.analyzer import views
from traceml.analyzer.storage.interrupts import as_keyboard_interrupt
from traceml.analyzer.storage.step_range import StepRange
from traceml.analyzer.storage.store import Store, open_store
from traceml.analyzer.storage.tables import OpenRun, literal, select_segments
from traceml.errors import TraceMLError
from traceml.format.schema import TABLES

# A live run's files can be merged away under a query, which is then simply tried again.
_TRIES = 4
# In an analysis DuckDB spills to disk beyond this. With Polars' frames, that stays under 2 GB.
MEMORY_LIMIT = "1GB"

_Result = TypeVar("_Result")


def connect(filesystems: Iterable[Any] = ()) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "perfect_ht_threshold": 17,  # up to 2**17 groups index an array, with no hashing
            # By default DuckDB spills into the current directory, which may be the run.
            "temp_directory": os.path.join(tempfile.gettempdir(), f"traceml-{uuid.uuid4().hex}"),
        }
    )
    # Each connection is short-lived, and segments never change.
    connection.execute("set parquet_metadata_cache = true")
    remote = {type(fs): fs for fs in filesystems if fs is not None}
    for filesystem in remote.values():
        connection.register_filesystem(filesystem)
    connection.execute(f"set enable_external_file_cache = {bool(remote)}")
    return _without_bar(connection)


def _without_bar(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    # In a notebook without ipywidgets DuckDB refuses this setting, and shows no bar anyway.
    with suppress(duckdb.InvalidInputException):
        connection.execute("set enable_progress_bar = false")
    return connection


class Database:
    """Runs in one connection. `attempt` repeats work after damaged or vanished files upset it."""

    def __init__(
        self, paths: Sequence[str | os.PathLike[str]], steps: StepRange, *, live: bool = False
    ) -> None:
        self.steps = steps
        self._paths = paths
        self._live = live
        self._stores: list[Store] = []
        self._views: set[str] = set()
        self._checked = False
        self.runs: list[OpenRun] = []

    @as_keyboard_interrupt()
    def attempt(self, work: Callable[[], _Result]) -> _Result:
        for _ in range(_TRIES):
            try:
                if not self.runs:
                    self._open()
                return work()
            except FileNotFoundError:
                self.forget()
            except (duckdb.ParserException, duckdb.CatalogException, duckdb.InterruptException):
                raise
            except duckdb.Error:
                if not self._stores or not self._repair():
                    raise
                self.runs = []
        raise TraceMLError("The run's files keep changing while they are read. Try again.")

    def cursor(self) -> duckdb.DuckDBPyConnection:
        """Another connection to the same runs, with temporary tables of its own."""
        return _without_bar(self.connection.cursor())

    def forget(self) -> None:
        """Look at the files anew before the next work."""
        self._stores, self.runs, self._checked = [], [], False

    def _open(self) -> None:
        if not self._stores:
            partial = self.steps != StepRange()
            self._stores = [open_store(p, partial=partial, live=self._live) for p in self._paths]
            names = [store.name for store in self._stores]
            for index, (store, path) in enumerate(zip(self._stores, self._paths, strict=True)):
                if path in self._paths[:index]:
                    raise TraceMLError(f"{path} is given twice. Name each run once.")
                if names.count(store.name) > 1:
                    store.name = os.fspath(path)
        self.connection = connect(store.folder.filesystem for store in self._stores)
        self._views = set()
        self.runs = [OpenRun(self.connection, store) for store in self._stores]

    def _repair(self) -> bool:
        """Find the segments that DuckDB cannot read, and leave them out. Whether any were."""
        segments = [
            (store, table, segment)
            for store in self._stores
            for table, found in store.segments.items()
            for segment in found
        ]
        listed = {(id(s), t): s.folder.entries(t) for s in self._stores for t in TABLES}
        if any(s.name.split("/")[1] not in listed[id(store), t] for store, t, s in segments):
            self.forget()
            return True
        if self._checked:
            return False
        self._checked = True
        connection = connect(store.folder.filesystem for store in self._stores)
        repaired = False
        for store, table, segment in segments:
            try:
                query = select_segments(store, table, [segment])
                connection.execute(f"select max(columns(*)) from ({query})").fetchall()
            except duckdb.Error:
                store.leave_out(table, segment, "unreadable")
                repaired = True
        return repaired

    def keep_newest(self, count: int) -> None:
        """Narrow the views to that many of the newest steps."""
        query = f"select max(step) from ({self.runs[0].rows('steps')})"
        newest = self.connection.execute(query).fetchall()[0][0] or 0
        self.steps = StepRange(newest + 1 - count) if newest >= count else StepRange()

    def create_views(self, names: Sequence[str] = views.NAMES) -> None:
        """Each takes milliseconds to bind, so an analysis names only those that it reads."""
        if missing := [name for name in names if name not in self._views]:
            self.connection.execute(self.definitions(missing))
            self._views.update(missing)

    def definitions(self, names: Sequence[str]) -> str:
        """The statements that make some views, and the stored tables under them."""
        statements = ["create schema if not exists stored"]
        for table in (*TABLES, "ranks"):
            within = self.steps.condition if "step" in TABLES.get(table, ()) else "true"
            union = " union all ".join(
                f"select {literal(run.store.name)} as run, * from ({run.stored(table)}) "
                f"where {within}"
                for run in self.runs
            )
            statements.append(f"create view if not exists stored.{table} as {union}")
        statements += [f"create view if not exists {n} as {views.view(n).query}" for n in names]
        return ";".join(statements)
