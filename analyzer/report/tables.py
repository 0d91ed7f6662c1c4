"""A table of plain text, which every format draws and escapes in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass

from traceml.analyzer.escaping import markdown


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int = 1  # the others hold figures
    title: str = ""


def markdown_table(table: Table) -> list[str]:
    header, *rows = (
        f"| {' | '.join(markdown(str(cell)) for cell in row)} |"
        for row in (table.header, *table.rows)
    )
    figures = len(table.header) - table.text_columns
    return ["", header, "|" + "---|" * table.text_columns + "--:|" * figures, *rows]
