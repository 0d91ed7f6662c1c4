"""Turns a run's aggregates into ranked findings and a ledger of its time."""

from dataclasses import dataclass, replace

from traceml.analyzer.aggregates.frames import Aggregates
from traceml.analyzer.diagnoses.baseline import absent_ranks, compute_bound, few_steps, no_phases
from traceml.analyzer.diagnoses.communication import communication_bound
from traceml.analyzer.diagnoses.crash import crash
from traceml.analyzer.diagnoses.device import launch_overhead, transfer_bound
from traceml.analyzer.diagnoses.evidence import Evidence, gather
from traceml.analyzer.diagnoses.hang import hang
from traceml.analyzer.diagnoses.host import cpu_contention, debug_settings, pinned_workers
from traceml.analyzer.diagnoses.ledger import ledger
from traceml.analyzer.diagnoses.loading import input_bound
from traceml.analyzer.diagnoses.memory import gpu_pressure, host_pressure, memory_creep
from traceml.analyzer.diagnoses.slowdown import slowdown
from traceml.analyzer.diagnoses.stragglers import stragglers
from traceml.analyzer.diagnoses.waits import named_waits, user_code
from traceml.analyzer.result import Finding, LedgerEntry
from traceml.analyzer.thresholds import Thresholds

# After the stragglers, each claims its time from what those before it left: causes come first.
TIME_RULES = (
    slowdown,
    named_waits,
    pinned_workers,
    input_bound,
    transfer_bound,
    communication_bound,
    cpu_contention,
    launch_overhead,
    user_code,
)
MEMORY_RULES = (memory_creep, host_pressure, gpu_pressure)
_SEVERITIES = ("critical", "warning", "info")


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]  # ranked, the verdict first; never empty
    step_time: Finding  # the first that is about time
    ledger: tuple[LedgerEntry, ...]


def diagnose(aggregates: Aggregates, thresholds: Thresholds) -> Diagnosis:
    run = gather(aggregates, thresholds)
    ending = hang(run) or crash(run)
    timed = _about_time(run)
    memory = [finding for rule in MEMORY_RULES for finding in rule(run)]
    # The sort is stable, so among equals what costs time comes before what may cost it later.
    ranked = sorted([*timed, *memory], key=lambda finding: _SEVERITIES.index(finding.severity))
    findings = [ending, *ranked] if ending else ranked
    on_time = findings.index(timed[0])
    if absent := absent_ranks(run):
        for index in {0, on_time}:
            findings[index] = replace(findings[index], why=f"{findings[index].why} {absent.why}")
        findings.append(absent)
    step_time = findings[on_time]
    if ending and not run.steps:
        # The ending says why there are no steps.
        findings = [f for f in findings if (f.status, f.cause) != ("INSUFFICIENT DATA", "steps")]
    return Diagnosis(tuple(findings), step_time, ledger(run, findings))


def _about_time(run: Evidence) -> list[Finding]:
    """The findings on step time, ranked. There is always one."""
    found = list(debug_settings(run))
    if not run.enough_steps:
        return [*found, few_steps(run)]
    lagging, budget = stragglers(run)
    found += lagging
    for rule in TIME_RULES:
        found += rule(run, budget)
    if all(finding.severity == "info" for finding in found):
        found.insert(0, compute_bound(run) if run.compute_known else no_phases(run))

    def rank(finding: Finding) -> tuple[int, float]:
        # A warning whose cost cannot be measured is a cause, and inflates those that can.
        unknown = 0.0 if finding.severity == "info" else float("inf")
        return _SEVERITIES.index(finding.severity), -(finding.lost_s or unknown)

    return sorted(found, key=rank)
