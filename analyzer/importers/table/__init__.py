"""Imports step tables, a chunk at a time, so that memory does not grow with their length."""

import itertools
import shlex
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import polars as pl

from traceml.analyzer.formatting import plural
from traceml.analyzer.importers.files import rank_in_name
from traceml.analyzer.importers.staging import MAX_RANKS, write_rows
from traceml.analyzer.importers.table.cells import decimal_mark, refuse, typed
from traceml.analyzer.importers.table.columns import (
    ELAPSED,
    LABELS,
    Column,
    Names,
    normal,
    unused_times,
)
from traceml.analyzer.importers.table.duplicates import KEY, Chunks, refuse_duplicates
from traceml.analyzer.importers.table.reshape import from_clock, joined, widened
from traceml.analyzer.importers.table.sheets import ROW, Sheet, read_sheets
from traceml.errors import TraceMLError
from traceml.format.layout import RankInfo
from traceml.format.schema import PHASES

# Phases may pass their step by what rounding explains, up to this share of it.
_ROUNDING_SHARE = 0.05
# Writing a chunk takes about twice as long as reading and checking it.
_WRITERS = 2

_RANK = ("attempt", "rank")
_DEFAULTS = {
    **dict.fromkeys(_RANK, pl.lit(0, pl.Int32)),
    **dict.fromkeys(LABELS, pl.lit(None, pl.String)),
    "clock": pl.lit("host"),
    "status": pl.lit("ok"),
}


def import_tables(
    paths: Sequence[Path],
    folder: Path,
    mapping: Mapping[str, str],
    decimal: str | None,
    advance: Callable[[float], None],
) -> list[RankInfo]:
    names = Names(mapping)
    notes: list[str] = []

    def chunks() -> Chunks:
        for number, path in enumerate(paths):
            rank = rank_in_name(path) if len(paths) > 1 else None
            for sheet, rows in _read(path, names, decimal, rank, notes):
                advance((number + sheet.fraction_read) / len(paths))
                yield sheet, rows

    def write(number: int, rows: pl.DataFrame) -> None:
        # In the order of steps, so that a range of them skips most row groups.
        in_order = rows if rows["step"].is_sorted() else rows.sort("step", maintain_order=True)
        write_rows(folder, "steps", number, in_order)

    ranks = pl.DataFrame()
    writing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_WRITERS) as pool:
        for number, (sheet, rows) in enumerate(chunks()):
            ranks = _tally(sheet, rows, ranks)
            # A long table that repeats itself is best refused at once.
            if number == 0 and not ranks["ordered"].all():
                refuse_duplicates([rows], len(rows), folder, chunks)
            if len(writing) == _WRITERS:
                writing.popleft().result()
            writing.append(pool.submit(write, number, rows))
        for future in writing:
            future.result()
    if number > 0 and not ranks["ordered"].all():
        files = (folder / "steps").iterdir()
        keys = (pl.read_parquet(file.read_bytes(), columns=list(KEY)) for file in files)
        refuse_duplicates(keys, int(ranks["rows"].sum()), folder, chunks)
    return [
        RankInfo(
            rank["attempt"],
            rank["rank"],
            source="table",
            state="completed",
            host=rank["host"],
            group=rank["group"],
            step_rows=rank["rows"],
            notes=tuple(dict.fromkeys(notes)),
        )
        for rank in ranks.sort(_RANK).iter_rows(named=True)
    ]


def are_parts(paths: Sequence[Path]) -> bool:
    """Whether tables are parts of one run, and not repeats, to judge by how the first two begin."""
    starts = pl.concat(
        next(_read(path, Names({}), None, rank_in_name(path), []))[1].select("run", *KEY)
        for path in paths[:2]
    )
    return starts["run"].n_unique() == 1 and starts.n_unique() == len(starts)


def _read(
    path: Path, names: Names, decimal: str | None, rank: int | None, notes: list[str]
) -> Iterator[tuple[Sheet, pl.DataFrame]]:
    """One file's rows as they are stored, with ROW and the labels. No chunk is empty.

    `rank` is that of a file with no such column.
    """
    sheets = read_sheets(path, names)
    first = next(sheets, None)
    if first is None:
        raise TraceMLError(f"{path} has no steps: there are no rows below its header.")
    sheets = itertools.chain([first], sheets)
    if names.is_long(first.headers):
        sheets = iter([widened(joined(sheets), names)])
    elif ELAPSED in names.resolve(path, first.headers):
        sheets = iter([joined(sheets)])
    kept = untimed = 0
    for sheet in sheets:
        columns = names.resolve(path, sheet.headers)
        decimal = decimal or decimal_mark(sheet, columns, notes)
        time = columns.get("wall_us") or columns[ELAPSED]
        rows = _complete(sheet, typed(sheet, columns, decimal or "."), columns, time)
        if rank and "rank" not in columns:
            rows = rows.with_columns(rank=pl.lit(rank, pl.Int32))
        untimed += rows[time.name].null_count()
        rows = rows.drop_nulls(time.name)
        if time.name == ELAPSED:
            rows = from_clock(sheet, rows, time, notes)
        if len(rows):
            kept += len(rows)
            yield sheet, _balanced(sheet, rows, notes)
    if not kept:
        raise TraceMLError(f"{path} has no steps: {time.header} gives no step a time.")
    if untimed:
        notes.append(f"Left out of {path.name}: {plural(untimed, 'row')} with no {time.header}.")
    if unused := unused_times(sheet.headers, columns):
        notes.append(
            f"These columns were not read: {', '.join(unused[:10])}. "
            "`traceml import --column` reads one as a phase."
        )


def _complete(
    sheet: Sheet, rows: pl.DataFrame, columns: Mapping[str, Column], time: Column
) -> pl.DataFrame:
    """`rows` with defaults filled in. A row that still has no time is to be left out."""
    needed: pl.Expr = pl.any_horizontal(pl.exclude(ROW).is_not_null())
    if time.mapped:
        # A tracker's export also has rows that were logged for other reasons, such as validation.
        needed = pl.col(time.name).is_not_null()
    for column in (columns[name] for name in (*KEY, time.name) if name in columns):
        if rows[column.name].has_nulls():
            why = f"{column.header} has no value. Fill it in, or delete the row."
            if column is time:
                option = shlex.quote(f"{normal(time.header)}={time.header}")
                why += f" To skip all such rows, use `traceml import --column {option}`."
            refuse(sheet, rows, pl.col(column.name).is_null() & needed, lambda _: why)  # noqa: B023
    return rows.with_columns(
        (pl.col(name).fill_null(default) if name in columns else default).alias(name)
        for name, default in _DEFAULTS.items()
    )


def _balanced(sheet: Sheet, rows: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """`rows` with phases that add up to the step, or with none where the table gives none."""
    given = [name for phase in PHASES if (name := f"{phase}_us") in rows.columns]
    if not given:
        return rows
    wall, excess = pl.col("wall_us"), pl.col("excess")
    rows = rows.with_columns(excess=pl.sum_horizontal(given) - wall)
    if (rows["excess"] > 0).any():
        # The last digit that the row's times are given to, in microseconds.
        digit = pl.max_horizontal(
            pl.when(pl.all_horizontal(pl.col("wall_us", *given).fill_null(0) % unit == 0)).then(
                unit
            )
            for unit in (1, 10, 100, 1000)
        )
        rounding = digit * (len(given) + 1) / 2 + wall * 1e-6
        refuse(
            sheet,
            rows,
            excess > pl.min_horizontal(rounding, wall * _ROUNDING_SHARE),
            _exceeded,
        )
        if (rows["excess"] > len(given)).any():
            notes.append("Where rounded phases exceed their step, the largest was trimmed to fit.")
        for name in given:
            largest = (excess > 0) & (pl.col(name) == pl.max_horizontal(given))
            cut = pl.when(largest).then(excess).otherwise(0)
            rows = rows.with_columns(pl.col(name) - cut, excess - cut)
    named = [pl.col(name).is_not_null() for name in given if name != "other_us"]
    other = pl.col("other_us").fill_null(0) if "other_us" in given else pl.lit(0)
    known = pl.any_horizontal(*named, (other == wall) & (wall > 0))
    return rows.with_columns(other_us=pl.when(known).then(other - excess))


def _exceeded(row: dict[str, int]) -> str:
    return (
        f"the phases add up to {(row['wall_us'] + row['excess']) / 1e3:,} ms, which exceeds the "
        f"step's wall time of {row['wall_us'] / 1e3:,} ms. Phases must not overlap; check their "
        "units too."
    )


def _tally(sheet: Sheet, rows: pl.DataFrame, ranks: pl.DataFrame) -> pl.DataFrame:
    """`ranks`, a row per attempt and rank, brought up to date with one more chunk.

    `ordered` says that the rank's steps have only ever risen, so that none is a duplicate.
    """
    step = pl.col("step")
    fresh = rows.group_by(_RANK, maintain_order=True).agg(
        pl.col(LABELS).drop_nulls().first(),
        rows=pl.len().cast(pl.Int64),
        first=step.first(),
        last=step.last(),
        ordered=(step.diff() > 0).all(),
    )
    ranks = (
        pl.concat([ranks, fresh] if len(ranks) else [fresh])
        .group_by(_RANK, maintain_order=True)
        .agg(
            pl.col(LABELS).drop_nulls().first(),
            pl.col("rows").sum(),
            pl.col("first").first(),
            pl.col("last").last(),
            (pl.col("ordered") & (pl.col("first") > pl.col("last").shift())).all(),
        )
    )
    if len(ranks) > MAX_RANKS:
        raise TraceMLError(
            f"{sheet.path} has over {MAX_RANKS:,} ranks and attempts, which is the limit. "
            "Check that those columns hold what their names say."
        )
    if len(runs := ranks["run"].drop_nulls()):
        refuse(
            sheet,
            rows,
            pl.col("run") != runs[0],
            lambda row: (
                f"run is {row['run']!r}, but earlier rows are of {runs[0]!r}. "
                "Import one run at a time."
            ),
        )
    if rows["group"].count():
        earlier = ranks.select(*_RANK, earlier="group")
        refuse(
            sheet,
            rows.select(ROW, *KEY, "group").join(earlier, on=_RANK, maintain_order="left"),
            pl.col("group") != pl.col("earlier"),
            lambda row: (
                f"rank {row['rank']} is in the group {row['group']!r} here and in "
                f"{row['earlier']!r} above. A rank has one group."
            ),
        )
    return ranks
