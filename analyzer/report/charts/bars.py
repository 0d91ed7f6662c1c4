"""Horizontal bars: a step's phases, and the way from one step time to another."""

from dataclasses import dataclass

from traceml.analyzer.diff.result import Diff
from traceml.analyzer.report.wording import shown_phases
from traceml.analyzer.result import Summary

# A change that would print as 0.00 ms gets no bar.
_LEAST_CHANGE_MS = 0.005


@dataclass(frozen=True)
class Bar:
    """`start` and `share` are fractions of the widest extent."""

    label: str
    ms: float
    start: float
    share: float
    is_change: bool = False


def phase_bars(summary: Summary) -> list[Bar]:
    return [Bar(name, time.mean_ms, 0, time.share) for name, time in shown_phases(summary).items()]


def waterfall(diff: Diff) -> list[Bar]:
    """The old step time, each phase's change from the largest down, and the new step time."""
    base_ms, head_ms = diff.step_time.base_ms, diff.step_time.head_ms
    if not base_ms or not head_ms:
        return []
    deltas = {name: phase.delta_ms for name, phase in diff.phases.items()}
    changes = (deltas or {"change": head_ms - base_ms}).items()
    spans, level = [("base", 0.0, base_ms)], base_ms
    for name, delta in sorted(changes, key=lambda item: -abs(item[1])):
        if abs(delta) >= _LEAST_CHANGE_MS:
            spans.append((name, level, level + delta))
        level += delta
    spans.append(("head", 0.0, head_ms))
    widest = max(end for _, _, end in spans)
    return [
        Bar(
            name, to - at, min(at, to) / widest, abs(to - at) / widest, name not in ("base", "head")
        )
        for name, at, to in spans
    ]
