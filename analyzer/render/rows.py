"""Writes the result of a query as a table, CSV or JSON, a batch of rows at a time."""

import csv
import sys
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, TextIO

import duckdb
import msgspec

from traceml.analyzer.render.plain import printable

_TABLE_ROWS = 1_000
_BATCH_ROWS = 10_000
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def _rows(relation: duckdb.DuckDBPyRelation) -> Iterator[tuple[Any, ...]]:
    for batch in relation.to_arrow_reader(_BATCH_ROWS):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def aligned(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    from rich.cells import cell_len

    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.3f}" if abs(value) >= 0.1 or value == 0 else f"{value:.3g}"
        return "NULL" if value is None else printable(str(value))

    columns = []
    for name, *values in zip(header, *rows, strict=True):
        cells = [text(value) for value in (name, *values)]
        width = max(map(cell_len, cells))
        cells.insert(1, "-" * width)
        numeric = any(type(value) in (int, float, Decimal) for value in values)
        padded = [(cell, " " * (width - cell_len(cell))) for cell in cells]
        columns.append([pad + cell if numeric else cell + pad for cell, pad in padded])
    return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def _write_table(relation: duckdb.DuckDBPyRelation, file: TextIO) -> None:
    rows = list(islice(_rows(relation), _TABLE_ROWS + 1))
    file.write(aligned(relation.columns, rows[:_TABLE_ROWS]))
    if len(rows) > _TABLE_ROWS:
        print(f"Only the first {_TABLE_ROWS:,} rows; --format csv gives all.", file=sys.stderr)


def _write_csv(relation: duckdb.DuckDBPyRelation, file: TextIO) -> None:
    terminal = file.isatty()

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        guarded = "'" + value if value.startswith(_FORMULA_STARTS) else value
        return printable(guarded) if terminal else guarded

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(cell, relation.columns))
    writer.writerows(map(cell, row) for row in _rows(relation))


def _write_json(relation: duckdb.DuckDBPyRelation, file: TextIO) -> None:
    encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=str)
    names: list[str] = []
    for name in relation.columns:
        names.append(f"{name}_{len(names)}" if name in names else name)
    separator = "["
    for row in _rows(relation):
        file.write(f"{separator}\n{encoder.encode(dict(zip(names, row, strict=True))).decode()}")
        separator = ","
    file.write("[]\n" if separator == "[" else "\n]\n")


WRITERS: dict[str, Callable[[duckdb.DuckDBPyRelation, TextIO], None]] = {
    "table": _write_table,
    "csv": _write_csv,
    "json": _write_json,
}
