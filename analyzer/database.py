"""Puts runs into DuckDB: `stored.<table>` as recorded, and the public views on top."""

import json
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import duckdb

from traceml.analyzer import views
from traceml.analyzer.aggregates import RankState
from traceml.analyzer.states import rank_states
from traceml.analyzer.store import Segment, Store, open_store
from traceml.analyzer.warmup import HEAD_STEPS, HeadStep, first_steady_step
from traceml.errors import TraceMLError
from traceml.trace.schema import PHASES, TABLES

_SQL_TYPES = {
    "int32": "INTEGER",
    "int64": "BIGINT",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "bool": "BOOLEAN",
    "string": "VARCHAR",
}
_RANK_COLUMNS = {
    **dict.fromkeys(("attempt", "rank", "world_size", "pid"), "int32"),
    **dict.fromkeys(("host", "group", "state", "source"), "string"),
    **dict.fromkeys(("start_us", "end_us", "dropped_rows", "open_step", "open_phase_us"), "int64"),
    **dict.fromkeys(("open_phase", "open_location", "open_stack"), "string"),
    **dict.fromkeys(("error_type", "error_message", "error_phase", "error_location"), "string"),
    "error_step": "int64",
}
IMPORTED = ("profiler", "table")
# A live run's files can be merged away under a query, which is then simply tried again.
_TRIES = 4
# A longer stretch of host times is no backlog: device timing was given up.
_PENDING_STEPS = 64

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class StepRange:
    """Steps from `start` up to, but not including, `stop`. None leaves that end open."""

    start: int | None = None
    stop: int | None = None

    @staticmethod
    def parse(text: str | None) -> "StepRange":
        if text is None:
            return StepRange()
        match = re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", text, re.ASCII)
        if match is None:
            raise TraceMLError(f"Steps are given as A:B, such as 100:500 or 100:, not {text!r}.")
        start, stop = (int(end) if end else None for end in match.groups())
        if stop is not None and stop <= (start or 0):
            raise TraceMLError(f"The range {text} holds no step: B must be greater than A.")
        return StepRange(start, stop)

    @property
    def condition(self) -> str:
        tests = [f"step >= {self.start}"] if self.start is not None else []
        tests += [f"step < {self.stop}"] if self.stop is not None else []
        return " and ".join(tests) or "true"

    def of(self, query: str) -> str:
        return f"from ({query}) where {self.condition}"


@dataclass(frozen=True)
class Rows:
    """Queries for the tables that grow with the steps. One that has no rows is None."""

    steps: str
    phases: str | None
    stacks: str | None
    # Conditions: for a row of any table in the detected warm-up; for a step that is warm-up,
    # whether detected or stated; for a step that raised; and for one whose device times are due.
    warming: str
    warmup: str
    raised: str
    pending: str
    constant: dict[str, str]  # column of steps -> SQL for the one value that it has

    @property
    def ok(self) -> str:
        return f"(not {self.raised} and not {self.pending})"


def literal(text: str) -> str:
    return "'" + text.replace("\0", "").replace("'", "''") + "'"


def connect(filesystems: Iterable[Any] = ()) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "perfect_ht_threshold": 17,  # lets 16-bit keys index an array in place of a hash table
            # By default DuckDB spills into the current directory, which may be the run.
            "temp_directory": os.path.join(tempfile.gettempdir(), f"traceml-{uuid.uuid4().hex}"),
        }
    )
    # Each connection is short-lived, and segments never change.
    connection.execute("set parquet_metadata_cache = true")
    # In a notebook without ipywidgets DuckDB refuses this setting, and shows no bar anyway.
    with suppress(duckdb.InvalidInputException):
        connection.execute("set enable_progress_bar = false")
    remote = {type(fs): fs for fs in filesystems if fs is not None}
    for filesystem in remote.values():
        connection.register_filesystem(filesystem)
    connection.execute(f"set enable_external_file_cache = {bool(remote)}")
    return connection


def _select_rows(columns: Mapping[str, str], rows: Sequence[Mapping[str, object]]) -> str:
    """A query that gives `rows`. Columns that a row lacks are NULL."""
    types = {name: _SQL_TYPES[kind] for name, kind in columns.items()}
    if not rows:
        nulls = ", ".join(f'null::{kind} as "{name}"' for name, kind in types.items())
        return f"select {nulls} where false"
    parsed = f"from_json({literal(json.dumps(rows))}, {literal(json.dumps([types]))})"
    return f"select unnest({parsed}, max_depth := 2)"


def _glob(path: str) -> str:
    """A pattern that matches `path`, since DuckDB takes every path for one."""
    escaped = re.sub(r"([*?\[])", r"[\1]", path)
    # It splits a pattern at backslashes on every system.
    return escaped if escaped == path or os.sep == "\\" else escaped.replace("\\", "?")


def _files(store: Store, segments: Sequence[Segment]) -> str:
    return f"[{', '.join(literal(_glob(store.folder.address(s.name))) for s in segments)}]"


def _select_segments(store: Store, table: str, segments: Sequence[Segment]) -> str:
    if not segments:
        return _select_rows(TABLES[table], [])
    columns = ", ".join(f"{name}::{_SQL_TYPES[k]} as {name}" for name, k in TABLES[table].items())
    files = _files(store, segments)
    return f"select {columns} from read_parquet({files}, hive_partitioning = false)"


class OpenRun:
    """One run in a connection, as it was when it was opened."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, store: Store) -> None:
        self.store = store
        self.states = rank_states(store)
        self._connection = connection
        self.unsealed: dict[str, Any] = {}  # rows of journals: DuckDB's name -> Arrow table
        self._unsealed: dict[str, str] = {}  # table -> that name
        self._load_journals()
        self.first_steady = self._find_warmup()

    def _load_journals(self) -> None:
        if not self.store.journals:
            return
        import pyarrow as pa

        decoded = {id(reader): reader.tables() for reader in self.store.journals.values()}
        for table in TABLES:
            found = [decoded[id(reader)].get(table) for reader in self.store.unsealed(table)]
            if parts := [part for part in found if part is not None]:
                self._unsealed[table] = name = f"unsealed_{uuid.uuid4().hex}"
                self.unsealed[name] = pa.concat_tables(parts).combine_chunks()
                self._connection.from_arrow(self.unsealed[name]).create(name)

    def has(self, table: str) -> bool:
        return bool(self.store.segments[table]) or table in self._unsealed

    def rows(self, table: str, of: tuple[int, int] | None = None) -> str:
        """A query for a table's recorded rows; `of` names one (attempt, rank)."""
        segments = self.store.segments[table]
        if of:
            segments = [s for s in segments if s.span is None or s.span[:2] == of]
        query = _select_segments(self.store, table, segments)
        if table in self._unsealed:
            query += f" union all from {self._unsealed[table]}"
        return f"from ({query}) where attempt = {of[0]} and rank = {of[1]}" if of else query

    def leaders(self) -> list[RankState]:
        """The lowest rank of each attempt that has any file of steps."""
        spans = [segment.span for segment in self.store.segments["steps"]]
        spans += [span for span, reader in self.store.journals.items() if reader.step_rows]
        with_steps = {span[:2] for span in spans if span}
        anyone = None in spans
        leaders: dict[int, RankState] = {}
        for state in self.states:
            if anyone or (state.info.attempt, state.info.rank) in with_steps:
                leaders.setdefault(state.info.attempt, state)
        return list(leaders.values())

    def _find_warmup(self) -> dict[int, int]:
        first_steady = {}
        for leader in self.leaders():
            info = leader.info
            recorded = info.source not in IMPORTED
            head = self._connection.execute(f"""
                select step, coalesce(wall_us, 0), coalesce(compile_us, 0),
                    coalesce(checkpoint_us, 0) + coalesce(eval_us, 0)
                from ({self.rows("steps", (info.attempt, info.rank))})
                where {f"step < {HEAD_STEPS}" if recorded else "step is not null"}
                order by step limit {HEAD_STEPS}
            """).fetchall()
            step = first_steady_step([HeadStep(*row) for row in head], recorded)
            if step is not None:
                first_steady[info.attempt] = step
        return first_steady

    @property
    def warming(self) -> str:
        """The condition for a row that falls in the detected warm-up."""
        tests = [f"(attempt = {a} and step < {step})" for a, step in self.first_steady.items()]
        if len(tests) == 1 == len(self.leaders()):
            return f"(step < {max(self.first_steady.values())})"
        if len(tests) > 1:  # the first test settles nearly every row
            return f"(step < {max(self.first_steady.values())} and ({' or '.join(tests)}))"
        return tests[0] if tests else "false"

    def steps(self) -> str:
        """A query for the finished steps, with `warmup` filled in."""
        warmup = f"coalesce(warmup, {self.warming}) as warmup"
        return f"select * replace ({warmup}) from ({self.rows('steps')})"

    def reducible(self, steps: StepRange) -> Rows:
        phases, stacks = (
            steps.of(self.rows(table)) if self.has(table) else None
            for table in ("phases", "stacks")
        )
        constant = self._constant_columns()
        rows = steps.of(self.rows("steps"))
        if constant:
            values = ", ".join(f"{value} as {name}" for name, value in constant.items())
            rows = f"select * replace ({values}) from ({rows})"
        # Every pass tests every row with these, so they say no more than they must.
        stated = constant.get("warmup") != "null::BOOLEAN"
        warmup = f"coalesce(warmup, {self.warming})" if stated else self.warming
        all_ok = constant.get("status") == "'ok'::VARCHAR"
        raised = "false" if all_ok else "(status is distinct from 'ok')"
        pending = "false" if "clock" in constant else self._pending()
        return Rows(rows, phases, stacks, self.warming, warmup, raised, pending, constant)

    def _pending(self) -> str:
        """The condition for the last steps of an unfinished GPU run, which have host times only.

        Those show when work was queued, and would skew figures that are on the device's clock.
        """
        if all(state.state == "completed" for state in self.states):
            return "false"
        starts = self._connection.execute(f"""
            select attempt, min(timed) from (
                select attempt, max(step) as last, max(step) filter (clock = 'device') as timed
                from ({self.rows("steps")}) group by attempt, rank
            ) where last - timed between 1 and {_PENDING_STEPS} group by attempt
        """).fetchall()
        tests = " or ".join(f"(attempt = {attempt} and step > {step})" for attempt, step in starts)
        return f"((clock = 'host') is true and ({tests}))" if tests else "false"

    def _constant_columns(self) -> dict[str, str]:
        """Most columns of a run hold one value, or none. The footers show which need no reading."""
        segments = self.store.segments["steps"]
        if not segments:
            return {}
        found = self._connection.execute(f"""
            select path_in_schema, any_value(stats_min_value)
            from parquet_metadata({_files(self.store, segments)}) where num_values > 0 group by all
            having sum(stats_null_count) = sum(num_values)
                or bool_and((stats_null_count = 0 and stats_min_value = stats_max_value) is true)
                and min(stats_min_value) = max(stats_min_value)
        """).fetchall()
        kinds = TABLES["steps"]
        constant = {
            name: f"{'null' if value is None else literal(value)}::{_SQL_TYPES[kinds[name]]}"
            for name, value in found
            if name in kinds and name != "step"
        }
        if constant and "steps" in self._unsealed:
            tests = (f"bool_and({name} is not distinct from {v})" for name, v in constant.items())
            query = f"select {', '.join(tests)} from {self._unsealed['steps']}"
            holds = self._connection.execute(query).fetchall()[0]
            return dict(pair for pair, same in zip(constant.items(), holds, strict=True) if same)
        return constant

    def open_steps(self) -> str:
        """A query for the step that each running or killed rank was last seen in."""
        rows = [
            {
                "attempt": state.info.attempt,
                "rank": state.info.rank,
                "step": beat.step,
                "start_us": beat.time_us - beat.step_us,
                "clock": "host",
                "status": "open",
                "wall_us": beat.step_us,
                "warmup": beat.step < self.first_steady.get(state.info.attempt, 0),
                **{f"{phase}_us": beat.phases_us.get(phase) for phase in PHASES},
            }
            for state in self.states
            if state.state in ("running", "killed")
            and (beat := state.heartbeat)
            and beat.step is not None
        ]
        if rows:
            # The step may have ended between the heartbeat and the last write.
            ended = self._connection.execute(f"""
                select attempt, rank, max(step) from ({self.rows("steps")})
                where step >= {min(row["step"] for row in rows)} group by all
            """).fetchall()  # type: ignore[type-var]
            last = {(attempt, rank): step for attempt, rank, step in ended}
            rows = [
                row for row in rows if last.get((row["attempt"], row["rank"]), -1) < row["step"]
            ]
        return _select_rows(TABLES["steps"], rows)

    def ranks(self) -> str:
        return _select_rows(_RANK_COLUMNS, [_rank_row(state) for state in self.states])


def _rank_row(state: RankState) -> dict[str, object]:
    info, beat = state.info, state.heartbeat
    row = {name: getattr(info, name, None) for name in _RANK_COLUMNS} | {"state": state.state}
    if beat and state.state in ("running", "killed"):
        row["dropped_rows"] = max(info.dropped_rows, beat.dropped_rows)
        fields = ("step", "phase", "phase_us", "location", "stack")
        row |= {f"open_{name}": getattr(beat, name) for name in fields}
    if info.failure:
        fields = ("type", "message", "step", "phase", "location")
        row |= {f"error_{name}": getattr(info.failure, name) for name in fields}
    return row


class Database:
    """Runs in one connection. `attempt` repeats work after damaged or vanished files upset it."""

    def __init__(
        self, paths: Sequence[str | os.PathLike[str]], steps: StepRange, *, live: bool = False
    ) -> None:
        self.steps = steps
        self._paths = paths
        self._live = live
        self._stores: list[Store] = []
        self._has_views = self._checked = False
        self.runs: list[OpenRun] = []

    def attempt(self, work: Callable[[], _Result]) -> _Result:
        for _ in range(_TRIES):
            try:
                if not self.runs:
                    self._open()
                return work()
            except FileNotFoundError:
                self.forget()
            except (duckdb.ParserException, duckdb.CatalogException):
                raise
            except duckdb.Error:
                if not self._stores or not self._repair():
                    raise
                self.runs = []
        raise TraceMLError("The run's files keep changing while they are read. Try again.")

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
        self._has_views = False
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
                query = _select_segments(store, table, [segment])
                connection.execute(f"select max(columns(*)) from ({query})").fetchall()
            except duckdb.Error:
                store.leave_out(table, segment, "unreadable")
                repaired = True
        return repaired

    def create_views(self) -> None:
        if self._has_views:
            return

        def create(table: str, queries: Callable[[OpenRun], Iterable[str]]) -> None:
            within = self.steps.condition if "step" in TABLES.get(table, ()) else "true"
            union = " union all ".join(
                f"select {literal(run.store.name)} as run, * from ({query}) where {within}"
                for run in self.runs
                for query in queries(run)
            )
            self.connection.execute(f"create or replace view stored.{table} as {union}")

        self.connection.execute("create schema if not exists stored")
        create("steps", lambda run: [run.steps(), run.open_steps()])
        create("ranks", lambda run: [run.ranks()])
        for table in TABLES.keys() - {"steps"}:
            create(table, lambda run, table=table: [run.rows(table)])  # type: ignore[misc]
        for name in views.NAMES:
            self.connection.execute(f"create or replace view {name} as {views.view(name).query}")
        self._has_views = True
