"""An analysis in any format: "text", "json", "markdown" or "html"."""

from typing import TYPE_CHECKING

from traceml.analyzer.report.card import card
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
