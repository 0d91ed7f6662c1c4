"""Writes the result of a query as a table, CSV or JSON, a batch of rows at a time."""

import csv
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any, TextIO

import duckdb
import msgspec

from traceml.analyzer.escaping import printable
from traceml.analyzer.result import ascii_json
from traceml.errors import TraceMLError

_TABLE_ROWS = 1_000
_BATCH_ROWS = 10_000
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA = r"^([-=+@\t\r\n])"
# Endings of DuckDB's names for types.
_NUMBERS = ("int", "integer", "float", "double", "decimal", "boolean")


def _batches(relation: duckdb.DuckDBPyRelation, rows: int = _BATCH_ROWS) -> Iterator[list[Any]]:
    """Lists of columns."""
    # Python has no type for an interval of months, and would show three bare numbers.
    casts = ["::varchar" * (kind.id == "interval") for kind in relation.types]
    if any(casts):
        relation = relation.project(", ".join(f"#{n}{cast}" for n, cast in enumerate(casts, 1)))
    try:
        for batch in relation.to_arrow_reader(rows):
            if len(batch):
                yield [column.to_pylist() for column in batch.columns]
    except (OSError, OverflowError) as error:  # after the first batch, errors come from Arrow
        raise TraceMLError(f"The query failed. {error}") from error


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
    batches = (zip(*batch, strict=True) for batch in _batches(relation, _TABLE_ROWS + 1))
    rows = list(islice(chain.from_iterable(batches), _TABLE_ROWS + 1))
    file.write(aligned(relation.columns, rows[:_TABLE_ROWS]))
    if len(rows) > _TABLE_ROWS:
        print(f"Only the first {_TABLE_ROWS:,} rows; --format csv gives all.", file=sys.stderr)


def _write_csv(relation: duckdb.DuckDBPyRelation, file: TextIO) -> None:
    """DuckDB makes the lines, which is several times as fast as making an object of each value."""
    names = (re.sub(_FORMULA, r"'\1", printable(name)) for name in relation.columns)
    csv.writer(file, lineterminator="\n").writerow(names)
    cells = (_csv_cell(f"#{n}::varchar", kind.id) for n, kind in enumerate(relation.types, 1))
    for (lines,) in _batches(relation.project("concat(" + ", ',', ".join(cells) + ")")):
        # A blank line would be no row at all.
        text = "".join((line or '""') + "\n" for line in lines)
        file.write(printable(text, newlines=True) if file.isatty() else text)


def _csv_cell(text: str, kind: str) -> str:
    if kind.endswith(_NUMBERS):
        return text
    guarded = rf"regexp_replace({text}, '{_FORMULA}', '''\1')"
    quoted = f"""concat('"', replace({guarded}, '"', '""'), '"')"""
    return rf"""if(regexp_matches({text}, '[",\r\n]'), {quoted}, {guarded})"""


def _write_json(relation: duckdb.DuckDBPyRelation, file: TextIO) -> None:
    encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=str)
    names: list[str] = []
    for name in relation.columns:
        names.append(f"{name}_{len(names)}" if name in names else name)
    separator = "[\n"
    for batch in _batches(relation):
        rows = zip(*batch, strict=True)
        objects = (encoder.encode(dict(zip(names, row, strict=True))) for row in rows)
        file.write(separator + ascii_json(b",\n".join(objects)))
        separator = ",\n"
    file.write("[]\n" if separator == "[\n" else "\n]\n")


WRITERS: dict[str, Callable[[duckdb.DuckDBPyRelation, TextIO], None]] = {
    "table": _write_table,
    "csv": _write_csv,
    "json": _write_json,
}
