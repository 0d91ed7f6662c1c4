"""`traceml.diff`: two runs compared, as a dict."""

from typing import Any

from traceml.analyzer.diff.comparison import Limits
from traceml.analyzer.diff.result import Comparison
from traceml.analyzer.diff.sides import Source, compare
from traceml.analyzer.result import to_dict


class DiffDict(dict[str, Any]):
    """The diff's JSON object, which a notebook shows as a report."""

    comparison: Comparison

    def _repr_html_(self) -> str:
        from traceml.analyzer.report.html import diff_snippet_html

        return diff_snippet_html(self.comparison)


def diff(
    base: Source,
    head: Source,
    *,
    steps: str | None = None,
    noise_floor: float | None = None,
    fail_above: float | None = None,
    fail_memory_above: float | None = None,
) -> dict[str, Any]:
    """Compare two runs, summaries or folders of repeats, as `traceml diff --format json` does.

    `steps` is "A:B", and the other options are percentages. A limit raises nothing: its outcome is
    under "gates".
    """
    limits = Limits(noise_floor, fail_above, fail_memory_above)
    comparison = compare(base, head, steps=steps, limits=limits)
    result = DiffDict(to_dict(comparison.diff))
    result.comparison = comparison
    return result
