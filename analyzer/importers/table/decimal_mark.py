"""Tells whether a table writes one and a half as 1.5 or as 1,5."""

from collections.abc import Mapping

import polars as pl

from traceml.analyzer.importers.table.columns import KINDS, Column
from traceml.analyzer.importers.table.sheet import ROW, Sheet
from traceml.errors import TraceMLError


def number_pattern(decimal: str) -> str:
    """A number with this decimal mark, and perhaps a separator between its thousands."""
    other = "," if decimal == "." else "."
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}([{other}'’\s][0-9]{{3}})+)"  # noqa: RUF001
    return rf"^[-+−]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?$"  # noqa: RUF001


def decimal_mark(sheet: Sheet, columns: Mapping[str, Column], notes: list[str]) -> str | None:
    """The mark of the first number that can be read in only one way; None if no number has one."""
    texts = [
        column.header
        for column in columns.values()
        if "int" in KINDS[column.name]
        and sheet.cells.schema[column.header] == pl.String
        and sheet.cells[column.header].str.contains_any([".", ","]).any()
    ]
    if not texts:
        return None
    value = pl.col("value")
    cells = pl.concat(
        pl.DataFrame({ROW: sheet.cells[ROW], "header": header, "value": sheet.cells[header]})
        for header in texts
    )
    cells = cells.with_columns(value.str.strip_chars().str.strip_chars_end(" mnsu")).sort(
        ROW, maintain_order=True
    )
    marked = cells.filter(value.str.contains("[.,]")).with_columns(
        point=value.str.contains(number_pattern(".")),
        comma=value.str.contains(number_pattern(",")),
    )
    telling = marked.filter(pl.col("point") != pl.col("comma"))
    if len(telling):
        return "." if telling["point"][0] else ","
    # All that is left looks like 1,234 or 1.234.
    unclear = marked.filter("point")
    if unclear.is_empty():
        return None
    number, header, text = unclear.row(0)[:3]
    mark = "," if "," in text else "."
    if mark == "." and sheet.delimiter in (",", None):
        return mark
    semicolons = sheet.delimiter == ";"
    counts = [each.header for each in columns.values() if not each.scale and each.name != "epoch"]
    may_be_thousands = _suggest_thousands(cells, unclear, counts, semicolons)
    if not may_be_thousands and (mark == "." or semicolons):
        if mark == "." and semicolons:
            notes.append(
                f"The point in numbers such as {text} was read as a decimal mark. "
                "If it separates thousands, use `traceml import --decimal ,`."
            )
        return mark
    raise TraceMLError(
        f"{sheet.place(number)}: {header} is {text!r}, which is ambiguous: it may be "
        f"{text.replace(mark, '')} or {text.replace(mark, '.')}. Name the decimal mark with "
        "`traceml import --decimal .` or `--decimal ,`."
    )


def _suggest_thousands(
    cells: pl.DataFrame, unclear: pl.DataFrame, counts: list[str], semicolons: bool
) -> bool:
    """Whether a count would have a fraction, or numbers such as 987 share a column with 1.012."""
    header, value = pl.col("header"), pl.col("value")
    if len(unclear.filter(header.is_in(counts), ~value.str.ends_with("000"))):
        return True
    # Without semicolons a point is seldom between thousands, so the signs must be plainer.
    marked, whole = (".", "^[1-9][0-9]{0,2}$") if semicolons else (r"^.\.", "^[1-9][0-9]{2}$")
    headers = unclear.filter(value.str.contains(marked))["header"].unique().to_list()
    return len(cells.filter(header.is_in(headers), value.str.contains(whole))) > 0
