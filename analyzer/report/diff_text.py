"""A diff in any of the report formats. Text fits 80 columns, and Markdown a pull request."""

from itertools import zip_longest

from rich.cells import cell_len

from traceml.analyzer.diff.result import Comparison, Diff
from traceml.analyzer.escaping import markdown, printable
from traceml.analyzer.report.card import WIDTH, wrap
from traceml.analyzer.report.colours import SEVERITY_COLOURS, paint
from traceml.analyzer.report.diff_tables import Table, headline, tables
from traceml.analyzer.result import to_json

_LABEL = 10
_GAP = 2
_COLOURS = {
    "REGRESSION": SEVERITY_COLOURS["critical"],
    "INCONCLUSIVE": SEVERITY_COLOURS["warning"],
    "IMPROVEMENT": SEVERITY_COLOURS["info"],
}


def render(comparison: Comparison, format: str, colour: bool = False) -> str:
    """`format` is "text", "json", "markdown" or "html". Only text has `colour`."""
    if format == "json":
        return to_json(comparison.diff)
    if format == "markdown":
        return _markdown(comparison.diff)
    if format == "html":
        # Imported here, so that the other formats do not wait for Jinja2.
        from traceml.analyzer.report.html import diff_html

        return diff_html(comparison)
    return _text(comparison.diff, colour)


def _text(diff: Diff, colour: bool) -> str:
    lines = []
    for label, text in headline(diff):
        labelled = _labelled(label, text, colour)
        if label == "Verdict":
            lines.append(paint("-" * WIDTH, dim=colour))
            if colour:
                labelled = [labelled[0].replace(text, paint(text, _COLOURS.get(text), bold=True))]
        lines += labelled
    for table in tables(diff):
        lines += ["", *_columns(table, colour)]
    if diff.notes:
        lines.append("")
    for note in diff.notes:
        lines += _labelled("Note", note, colour)
    return "\n".join(lines) + "\n"


def _labelled(label: str, text: str, colour: bool) -> list[str]:
    first, *rest = wrap(text, WIDTH - _LABEL)
    head = paint(label, bold=colour) + " " * (_LABEL - len(label))
    return [head + first, *(" " * _LABEL + line for line in rest)]


def _columns(table: Table, colour: bool) -> list[str]:
    rows = [(table.title, *table.header[1:]), *table.rows]
    widths = [
        max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)
    ]
    if table.numeric:
        widths = [max(width, least) for width, least in zip(widths, (20, 10, 10, 10), strict=False)]
    while sum(widths) + _GAP * (len(widths) - 1) > WIDTH:
        widths[0 if table.numeric and widths[0] > _LABEL else widths.index(max(widths))] -= 1
    lines = []
    for row in rows:
        for parts in zip_longest(*map(wrap, row, widths), fillvalue=""):
            cells = []
            for column, (part, width) in enumerate(zip(parts, widths, strict=True)):
                pad = " " * (width - cell_len(part))
                cells.append(pad + part if column and table.numeric else part + pad)
            line = (" " * _GAP).join(cells).rstrip()
            lines.append(paint(line, bold=colour and row is rows[0]))
    return lines


def _markdown(diff: Diff) -> str:
    lines = [f"## TraceML diff: {diff.verdict}", "", markdown(diff.why), ""]
    lines += [
        f"- **{label}:** {markdown(text.replace(' -> ', ' → '))}"
        for label, text in headline(diff)
        if label not in ("Verdict", "Why")
    ]
    for table in tables(diff):
        rule = "|---|" + ("--:|" if table.numeric else "---|") * (len(table.header) - 1)
        lines += ["", f"### {table.title}", "", _row(table.header, False), rule]
        lines += [_row(row, table.numeric) for row in table.rows]
    if diff.notes:
        lines += ["", "### Notes", "", *(f"- {markdown(note)}" for note in diff.notes)]
    return "\n".join(lines) + "\n"


def _row(cells: tuple[str, ...], arrows: bool) -> str:
    shown = (cell.replace(" -> ", " → ") if arrows else cell for cell in cells)
    return f"| {' | '.join(map(markdown, shown))} |"
