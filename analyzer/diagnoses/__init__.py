"""Turns a run's aggregates into ranked findings and a ledger of its time."""

from dataclasses import dataclass

import polars as pl

from traceml.analyzer.aggregates import Aggregates
from traceml.analyzer.diagnoses.thresholds import Thresholds
from traceml.analyzer.render.plain import percent, rank_list, size
from traceml.analyzer.result import Finding, LedgerEntry
from traceml.trace.schema import PHASES


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]  # ranked, the verdict first; never empty
    step_time: Finding  # the first that is about time
    ledger: tuple[LedgerEntry, ...]


def diagnose(aggregates: Aggregates, thresholds: Thresholds) -> Diagnosis:
    ranks, series = aggregates.ranks, aggregates.series
    total = sum(ranks.group_by("attempt").agg(pl.max("total_ms"))["total_ms"]) / 1e3
    ledger = (LedgerEntry("useful", total, 1.0),)
    if len(series) < 3 or series["forward_ms"].null_count() == len(series):
        few = Finding("INSUFFICIENT DATA", "steps", "info", "Too few steps.", "Record more steps.")
        return Diagnosis((few,), few, ledger)
    mean = {t: series.select(pl.mean(f"{t}_ms")).item() or 0.0 for t in ("wall", *PHASES)}
    steps = int(series["steps"].sum())
    found = []

    def add(status: str, cause: str, ms: float, culprits: tuple[int, ...] = ()) -> None:
        share = ms / mean["wall"]
        if share >= thresholds.warning:
            why = f"It takes {percent(share)} of the time."
            advice = f"Look at {rank_list(culprits)}." if culprits else "Look at the phases."
            severity, gain = thresholds.severity(share), 1 / max(1 - share, 1e-3)
            lost = ms * steps / 1e3
            found.append(Finding(status, cause, severity, why, advice, lost, gain, culprits))

    rows = ranks.filter(pl.col("steps") > 0).sort("own_ms").to_dicts()
    excess = {p: (rows[-1][f"{p}_ms"] or 0) - (rows[0][f"{p}_ms"] or 0) for p in PHASES}
    if len(rows) > 1:
        status = "INPUT" if max(excess, key=excess.__getitem__) == "input" else "COMPUTE"
        lag = rows[-1]["own_ms"] - rows[-2]["own_ms"]
        add(f"{status} STRAGGLER", "persistent", lag, (rows[-1]["rank"],))
    add("INPUT-BOUND", "slow_fetch", rows[0]["input_ms"] or 0)
    add("WAIT-HEAVY", "user_code", rows[0]["other_ms"] or 0)
    found.sort(key=lambda finding: -(finding.lost_s or 0))
    largest = max(("forward", "backward", "optimizer"), key=mean.__getitem__)
    healthy = Finding("COMPUTE-BOUND", largest, "info", "Most time is compute.", "Nothing to fix.")
    timed = found[0] if found else healthy
    rss = series["rss_bytes"].drop_nulls()
    if len(rss) > 20 and (grown := rss[-1] - rss[len(rss) // 2]) > 2**24:
        why = f"Memory grew by {size(grown)}."
        found.append(Finding("MEMORY CREEP", "process", "warning", why, "Look for kept tensors."))
    return Diagnosis((*found, healthy) if timed is healthy else tuple(found), timed, ledger)
