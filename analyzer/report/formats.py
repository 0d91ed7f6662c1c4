"""An analysis or a diff in any format: "text", "json", "markdown" or "html"."""

from typing import TYPE_CHECKING

from traceml.analyzer.diff.result import Comparison
from traceml.analyzer.report.card import card
from traceml.analyzer.report.diff_text import diff_markdown, diff_text
from traceml.analyzer.report.markdown import markdown_report
from traceml.analyzer.result import to_json

if TYPE_CHECKING:
    from traceml.analyzer.analyze import Analysis


def render(analysis: "Analysis", format: str, colour: bool = False) -> str:
    if format == "json":
        return to_json(analysis.summary)
    if format == "markdown":
        return markdown_report(analysis.summary)
    if format == "html":
        # Imported here, so that the card does not wait for Jinja2.
        from traceml.analyzer.report.html import report_html

        return report_html(analysis)
    return card(analysis.summary, colour)


def render_diff(comparison: Comparison, format: str, colour: bool = False) -> str:
    if format == "json":
        return to_json(comparison.diff)
    if format == "markdown":
        return diff_markdown(comparison.diff)
    if format == "html":
        from traceml.analyzer.report.html import diff_html

        return diff_html(comparison)
    return diff_text(comparison.diff, colour)
