"""Accounts for all of a run's time, from the start of its first process to the end of its last."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import polars as pl

from traceml.analyzer.aggregates.frames import Aggregates
from traceml.analyzer.result import Finding, LedgerEntry
from traceml.analyzer.storage.states import RankState

# Where a cause alone would not say what was lost.
_BY_STATUS = ("STRAGGLER", "SLOWDOWN")
_BEFORE = ("startup", "warmup", "useful")
_AFTER = ("unfinished_steps", "hang", "shutdown", "unmeasured", "between_attempts")


def ledger(data: Aggregates, findings: Sequence[Finding]) -> tuple[LedgerEntry, ...]:
    seconds: dict[str, float] = defaultdict(float)
    states = {(state.info.attempt, state.info.rank): state for state in data.states}
    # One rank speaks for each attempt, because clocks on different hosts cannot be compared.
    longest = data.ranks.sort("attempt", "total_ms", pl.col("rank") * -1)
    rows = {row["attempt"]: row for row in longest.unique("attempt", keep="last").to_dicts()}
    previous_end = None
    for attempt in sorted({attempt for attempt, _ in states} | set(rows)):
        row = rows.get(attempt)
        peers = (state for (number, _), state in states.items() if number == attempt)
        state = states.get((attempt, row["rank"])) if row else next(peers)
        start, end = _span(state)
        if row is not None:
            _add_steps(seconds, row, state)
        elif state and start is not None and end is not None:
            seconds["unmeasured" if state.info.source == "watch" else "startup"] += end - start
        if start is not None and previous_end is not None:
            seconds["between_attempts"] += max(start - previous_end, 0.0)
        previous_end = end
    losses: dict[str, float] = defaultdict(float)
    for finding in findings:
        if finding.lost_s:
            # A hang is the step that never finished, or came after the last one.
            pools = ("unfinished_steps", "shutdown") if finding.status == "HANG" else ("useful",)
            wanted = finding.lost_s
            for pool in pools:
                taken = min(wanted, max(seconds[pool], 0.0))
                seconds[pool] -= taken
                wanted -= taken
                losses[_name(finding)] += taken
    seconds |= losses
    names = dict.fromkeys([*_BEFORE, *(name for name in losses if name != "hang"), *_AFTER])
    kept = {name: seconds[name] for name in names if seconds[name] >= 1e-6}
    return tuple(LedgerEntry(name, s, s / sum(kept.values())) for name, s in kept.items())


def _name(finding: Finding) -> str:
    if finding.cause and finding.status != "HANG" and not finding.status.endswith(_BY_STATUS):
        return finding.cause
    return finding.status.lower().replace(" ", "_").replace("-", "_")


def _span(state: RankState | None) -> tuple[float | None, float | None]:
    """When a process began, and when it was last known to exist, in seconds."""
    if state is None or state.info.start_us is None:
        return None, None
    end = state.info.end_us and state.info.end_us / 1e6
    if state.heartbeat and state.state != "completed":
        end = max(end or 0.0, state.heartbeat.time_us / 1e6 + (state.silent_s or 0.0))
    return state.info.start_us / 1e6, end


def _add_steps(seconds: dict[str, float], row: dict[str, Any], state: RankState | None) -> None:
    total, warmup = (row["total_ms"] or 0.0) / 1e3, (row["warmup_ms"] or 0.0) / 1e3
    steady = (row["wall_ms"] or 0.0) * row["steps"] / 1e3
    seconds["warmup"] += warmup
    seconds["useful"] += steady
    seconds["unfinished_steps"] += max(total - warmup - steady, 0.0)
    start, end = _span(state)
    if state is None or start is None or row["start_ms"] is None:
        return
    # A range of steps has no start-up before it, and no end after it.
    if row["first_step"] == 0:
        seconds["startup"] += max(row["start_ms"] / 1e3 - start, 0.0)
    last = state.heartbeat.step if state.heartbeat else None
    if row["rows"] >= (state.info.step_rows or last or 0) and end is not None:
        after = "shutdown" if state.state == "completed" else "unfinished_steps"
        seconds[after] += max(end - row["start_ms"] / 1e3 - total, 0.0)
