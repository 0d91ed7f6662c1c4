"""A chunk of a table's cells, not interpreted yet, and the way to refuse one of its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from traceml.errors import TraceMLError

ROW = "\0row"  # the column of line or row numbers; no header is spelled like it
# A chunk is held in memory several times over, and text takes more room than numbers.
TEXT_CHUNK_ROWS = 2**17
PARQUET_CHUNK_ROWS = 2**19


@dataclass(frozen=True)
class Sheet:
    path: Path
    headers: Sequence[str]  # all of the file's
    cells: pl.DataFrame  # ROW, and the columns that may be needed
    fraction_read: float
    delimiter: str | None = None
    row_word: str = "line"

    def place(self, row: int) -> str:
        return f"{self.path}, {self.row_word} {row}"

    def refuse(
        self, rows: pl.DataFrame, wrong: pl.Expr, why: str | Callable[[dict[str, Any]], str]
    ) -> None:
        """Raise for the first of `rows` that is `wrong`, if any is."""
        if not rows.select(wrong.any()).item():
            return
        found = rows.filter(wrong)
        row = found.row(0, named=True)
        step = f" (step {row['step']})" if isinstance(row.get("step"), int) else ""
        more = f" {len(found) - 1:,} later rows are alike." if len(found) > 2 else ""
        reason = why if isinstance(why, str) else why(row)
        raise TraceMLError(f"{self.place(row[ROW])}{step}: {reason}{more}")
