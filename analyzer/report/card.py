"""The text card. Without colour it adds nothing but ASCII, so that any log can hold it."""

import sys

from rich.cells import cell_len, chop_cells

from traceml.analyzer.escaping import printable
from traceml.analyzer.formatting import duration, percent
from traceml.analyzer.report import wording
from traceml.analyzer.report.colours import PHASE_COLOURS, SEVERITY_COLOURS, paint
from traceml.analyzer.result import Finding, Summary

WIDTH = 80
_LABEL = 10
_NAME = 14
_BAR = 30


def card(summary: Summary, colour: bool = False) -> str:
    blocks = colour and (sys.stdout.encoding or "").lower().startswith("utf")
    lines = _labelled("TraceML", [f"{summary.run.name}: {wording.run_line(summary)}"], colour)
    lines.append(paint(("─" if blocks else "-") * WIDTH, dim=colour))
    lines += _finding("Verdict", summary.verdict, colour)
    for finding in summary.findings[1:]:
        lines += ["", *_finding("Also", finding, colour)]
    if step := wording.step_line(summary):
        lines += ["", *_labelled("Step", [step], colour)]
        lines += _phases(summary, colour, "▇" if blocks else "#")
    if facts := wording.facts(summary):
        lines.append("")
    for label, texts in facts.items():
        lines += _labelled(label, texts, colour)
    return "\n".join(lines) + "\n"


def wrap(text: str, width: int, hang: str = "") -> list[str]:
    """Lines of at most `width` cells, of which a CJK character takes two."""
    lines = [""]
    for word in printable(text).split():
        for piece in chop_cells(word, width - len(hang)):
            if not lines[-1]:
                lines[-1] = piece
            elif cell_len(lines[-1]) + 1 + cell_len(piece) <= width:
                lines[-1] += f" {piece}"
            else:
                lines.append(hang + piece)
    return lines


def _labelled(label: str, texts: list[str], colour: bool) -> list[str]:
    hang = "  " if len(texts) > 1 else ""
    first, *rest = (line for text in texts for line in wrap(text, WIDTH - _LABEL, hang))
    head = paint(label, bold=colour) + " " * (_LABEL - len(label))
    return [head + first, *(" " * _LABEL + line for line in rest)]


def _finding(label: str, finding: Finding, colour: bool) -> list[str]:
    lines = _labelled(label, [wording.headline(finding)], colour)
    if colour:
        painted = paint(finding.status, SEVERITY_COLOURS[finding.severity], bold=True)
        lines[0] = lines[0].replace(finding.status, painted, 1)
    is_verdict = label == "Verdict"
    for name, text in wording.explanation(finding, lesser=not is_verdict):
        lines += _labelled(name if is_verdict else f"  {name}", [text], colour and is_verdict)
    return lines


def _phases(summary: Summary, colour: bool, block: str) -> list[str]:
    lines = []
    for name, time in wording.shown_phases(summary).items():
        bar = block * round(min(time.share, 1) * _BAR)
        figures = f"{duration(time.mean_ms):>9} {percent(time.share):>5}"
        painted = paint(bar, PHASE_COLOURS[name] if colour else None)
        lines.append(f"{'':{_LABEL}}{name:{_NAME}}{figures}  {painted}".rstrip())
    for name, ms in wording.user_phases(summary):
        label = wrap(name, WIDTH - _LABEL - 16)[0]
        pad = " " * (_NAME - 2 - cell_len(label))
        lines.append(f"{'':{_LABEL + 2}}{label}{pad} {duration(ms):>8}")
    return lines
