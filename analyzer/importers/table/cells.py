"""Turns a table's cells into typed values, or says which cell cannot be read and why."""

from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from traceml.analyzer.importers.staging import TYPES
from traceml.analyzer.importers.table.columns import ELAPSED, KINDS, MICROSECONDS, Column
from traceml.analyzer.importers.table.sheets import ROW, Sheet
from traceml.errors import TraceMLError

_BLANKS = ["", "-", "–", "—", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]  # noqa: RUF001
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
_CHOICES = {"clock": ["host", "device"], "status": ["ok", "error", "open"]}
_CLOCKS = (ELAPSED, "start_us")
# No step lasts a month, and sums of such times cannot overflow.
_MAX_TIME_US = 30 * 86_400 * 10**6
_LARGEST = {"attempt": 10**9 - 1, "rank": 10**9 - 1, "int32": 2**31 - 1, "int64": 2**53}
_TIMESTAMP = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d"


def refuse(
    sheet: Sheet, rows: pl.DataFrame, wrong: pl.Expr, why: Callable[[dict[str, Any]], str]
) -> None:
    """Raise for the first of `rows` that is `wrong`, if any is."""
    if not rows.select(wrong.any()).item():
        return
    found = rows.filter(wrong)
    row = found.row(0, named=True)
    step = f" (step {row['step']})" if isinstance(row.get("step"), int) else ""
    more = f" {len(found) - 1:,} later rows are alike." if len(found) > 2 else ""
    raise TraceMLError(f"{sheet.place(row[ROW])}{step}: {why(row)}{more}")


def _cleaned(cells: pl.Expr) -> pl.Expr:
    """Text without its padding, and NULL where it stands for nothing."""
    text = cells.str.normalize("NFKC").str.strip_chars().str.strip_chars("\u200b\ufeff")
    return pl.when(~text.str.to_lowercase().is_in(_BLANKS)).then(text)


def _number_pattern(decimal: str) -> str:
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
        point=value.str.contains(_number_pattern(".")),
        comma=value.str.contains(_number_pattern(",")),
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


def typed(sheet: Sheet, columns: Mapping[str, Column], decimal: str) -> pl.DataFrame:
    """ROW and the table's columns, with the names, types and units of the stored table."""
    rows = sheet.cells.select(ROW)
    for column in sorted(columns.values(), key=lambda column: column.name != "step"):
        cells = sheet.cells[column.header]
        if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
            raise TraceMLError(
                f"{sheet.path}: {column.header} holds {cells.dtype}, not one value for each row."
            )
        given = rows.select(pl.col(ROW, "^step$"), cell=cells)
        if "int" in KINDS[column.name]:
            values = _numbers(sheet, given, column, decimal)
        else:
            values = _words(sheet, given, column)
        # The range of numbers has been checked, and need not be again.
        values = values.cast(TYPES[KINDS[column.name]], wrap_numerical=True)
        rows = rows.with_columns(values.alias(column.name))
    return rows


def _words(sheet: Sheet, rows: pl.DataFrame, column: Column) -> pl.Series:
    if KINDS[column.name] == "bool" and rows["cell"].dtype == pl.Boolean:
        return rows["cell"]
    allowed = list(_BOOLEANS) if KINDS[column.name] == "bool" else _CHOICES.get(column.name)
    text = pl.col("cell").cast(pl.String)
    if allowed is None:
        return rows.select(text.str.strip_chars().replace("", None)).to_series()
    if not rows.select(text.is_in(allowed).all()).item():
        text = _cleaned(text).str.to_lowercase()
        expected = " or ".join(_CHOICES.get(column.name, ["true", "false"]))
        refuse(
            sheet,
            rows,
            ~text.is_in(allowed),
            lambda row: (
                f"{column.header} is {str(row['cell'])[:60]!r}; it must be {expected}. "
                f"To leave the column out, use `traceml import --column {column.name}=`."
            ),
        )
    words = rows.select(text).to_series()
    return words if column.name in _CHOICES else words.replace_strict(_BOOLEANS, default=None)


def _check(sheet: Sheet, rows: pl.DataFrame, column: Column, wrong: pl.Expr, problem: str) -> None:
    refuse(
        sheet, rows, wrong, lambda row: f"{column.header} is {str(row['cell'])[:60]!r}, {problem}"
    )


def _numbers(sheet: Sheet, rows: pl.DataFrame, column: Column, decimal: str) -> pl.Series:
    """Whole numbers in the stored unit, all within the range of the stored type."""
    cells, scale = rows["cell"], column.scale
    if cells.dtype == pl.String:
        values = _parsed(sheet, rows, column, decimal)
    elif cells.dtype == pl.Duration and scale:
        values = cells.dt.total_microseconds()
    elif cells.dtype == pl.Datetime and column.name in _CLOCKS:
        values = cells.dt.epoch("us")
    elif cells.dtype in (pl.Int32, pl.Int64) and not scale:
        values = cells.cast(pl.Int64)
    elif cells.dtype.is_numeric() or cells.dtype == pl.Null:
        values = cells.cast(pl.Float64) * (scale or 1.0)
    else:
        raise TraceMLError(f"{sheet.path}: {column.header} holds {cells.dtype}, not numbers.")
    if scale and column.name not in _CLOCKS:
        largest, too_large = _MAX_TIME_US, "which is over 30 days. Check the column's unit."
    else:
        largest = _LARGEST.get(column.name, _LARGEST[KINDS[column.name]])
        too_large = "which is too large."
    if not values.is_between(0, largest).all():
        values = values.cast(pl.Float64).fill_nan(None)
        negative = "which is negative. Correct or delete the row."
        _check(sheet, rows, column, pl.lit(values) < 0, negative)
        _check(sheet, rows, column, pl.lit(values) > largest, too_large)
    if values.dtype.is_integer():
        return values
    if column.name in ("attempt", "rank", "step"):
        _check(
            sheet, rows, column, pl.lit(values != values.floor()), "which is not a whole number."
        )
    # A fractional epoch is still the epoch that it is in.
    return values.floor() if column.name == "epoch" else values.round()


def _parsed(sheet: Sheet, rows: pl.DataFrame, column: Column, decimal: str) -> pl.Series:
    """The numbers that text spells, in the stored unit."""
    cell, scale = pl.col("cell"), column.scale or 1.0
    plain = rows["cell"].cast(pl.Float64, strict=False)
    if decimal == "." and (plain.is_finite().fill_null(False) | (rows["cell"] == "")).all():
        return plain * scale
    # A cell may repeat its column's unit. Any other unit is refused with the cell.
    unit = next((unit for unit, size in MICROSECONDS.items() if size == column.scale), "")
    rows = rows.with_columns(_cleaned(cell).str.replace(rf"([0-9])\s*{unit}$", "${1}"))
    if column.name in _CLOCKS and rows["cell"].str.contains(_TIMESTAMP).any():
        times = rows.select(_timestamps(cell)).to_series()
        unread = cell.is_not_null() & pl.lit(times).is_null()
        _check(sheet, rows, column, unread, "which is not an ISO 8601 time.")
        return times
    nor = ", nor a time such as 2025-01-31T12:00:00" if column.name in _CLOCKS else ""
    problem = f"which is not a number with {decimal!r} as its decimal mark{nor}. Correct it."
    _check(sheet, rows, column, ~cell.str.contains(_number_pattern(decimal)), problem)
    digits = cell.str.replace_all(rf"[^-+−0-9eE{decimal}]", "")  # noqa: RUF001
    digits = digits.str.replace_many([decimal, "−"], [".", "-"])  # noqa: RUF001
    return rows.select(digits.cast(pl.Float64) * scale).to_series()


def _timestamps(text: pl.Expr) -> pl.Expr:
    iso = text.str.replace(" ", "T").str.replace("(Z| UTC)$", "+00:00")
    return pl.coalesce(
        iso.str.to_datetime(f"%Y-%m-%dT%H:%M:%S%.f{zone}", strict=False).dt.epoch("us")
        for zone in ("", "%#z")
    )
