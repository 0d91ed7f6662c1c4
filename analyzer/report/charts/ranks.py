"""The heat map of own work, by rank and step."""

import math
from itertools import groupby

import polars as pl

from traceml.analyzer.report.charts.data import Chart, Heat, Level, Values, number
from traceml.analyzer.result import Summary

_ROWS, _COLUMNS = 128, 240
# Where ranks share rows, this many blamed ones get their own, drawn this many rows high.
_MOST_APART, _APART_HEIGHT = 8, 4
# The darkest colour stands for at least 1.3 usual steps, so that noise stays pale, and at most 3.
_DARKEST = (1.3, 3.0)


def heat_map(
    summary: Summary, cells: pl.DataFrame, attempts: list[tuple[int, int, int]]
) -> Chart | None:
    """`cells` are those of the aggregates, with their place `x` on the step axis."""
    cells = cells.drop_nulls("own_ms")
    ranks = cells["rank"].unique().sort().to_list()
    if len(ranks) < 2:
        return None
    blamed = {rank for finding in summary.findings for rank in finding.ranks}
    rows = _rows(ranks, blamed)
    first_of = {rank: row[0] for row in rows for rank in row}
    cells = cells.with_columns(
        row=pl.col("rank").replace_strict(first_of),
        column=(pl.col("x").rank("dense") - 1) // math.ceil(cells["x"].n_unique() / _COLUMNS),
    )
    columns = cells.group_by("column").agg(pl.col("x").min(), until=pl.col("x").max() + 1)
    columns = columns.sort("column")
    highest = cells.group_by("row", "column").agg(pl.col("own_ms").max().round_sig_figs(4))
    values: dict[int, Values] = {row[0]: [None] * len(columns) for row in rows}
    for first, column, ms in highest.iter_rows():
        values[first][column] = ms
    own = highest["own_ms"]
    low = number(own.quantile(0.25, "lower"))
    heat = Heat(
        rows=[f"{row[0]}" if len(row) == 1 else f"{row[0]}-{row[-1]}" for row in rows],
        values=[values[row[0]] for row in rows],
        low=low,
        high=min(max(number(own.max()), _DARKEST[0] * low), _DARKEST[1] * number(own.median())),
        marked=[place for place, row in enumerate(rows) if blamed.intersection(row)],
    )
    level = Level(columns["x"].to_list(), [], columns["until"].to_list())
    return Chart("step", "rank", [level], attempts=attempts, heat=heat)


def _rows(ranks: list[int], blamed: set[int]) -> list[list[int]]:
    """The ranks in each row."""
    size = math.ceil(len(ranks) / _ROWS)
    apart = blamed if size > 1 and len(blamed) <= _MOST_APART else set()
    stretches = groupby(enumerate(ranks), lambda x: (x[0] // size, x[1] if x[1] in apart else None))
    rows = []
    for (_, alone), members in stretches:
        rows += [[rank for _, rank in members]] * (1 if alone is None else _APART_HEIGHT)
    return rows
