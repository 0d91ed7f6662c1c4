"""Reads the `final_summary.json` of traceml-ai, so that its users keep their baselines."""

from typing import Any

from traceml.analyzer import result
from traceml.analyzer.result import Finding, Memory, PhaseTime, Ranks, RunInfo, StepTime, Usage
from traceml.errors import TraceMLError

TRACEML_AI = "traceml-ai"

_PHASES = {
    "input": "input_wait_ms",
    "h2d": "h2d_ms",
    "forward": "forward_ms",
    "backward": "backward_ms",
    "optimizer": "optimizer_ms",
}
_STATUSES = {"H2D-BOUND": "TRANSFER-BOUND", "RESIDUAL-HEAVY": "WAIT-HEAVY"}
_SEVERITIES: dict[str, result.Severity] = {"warn": "warning", "crit": "critical"}


def is_traceml_ai_summary(document: dict[str, Any]) -> bool:
    return "schema_version" in document and "step_time" in document


def from_traceml_ai(document: dict[str, Any], name: str) -> result.Summary:
    """A summary with means only: no blocks, and tails that repeat the mean."""
    average = ("step_time", "global", "average")
    mean_ms = _number(document, *average, "step_time_ms")
    if not mean_ms:
        raise TraceMLError(
            f"{name} is a traceml-ai summary with no step_time.global.average.step_time_ms. "
            "Use one that traceml-ai 0.5 wrote for a run with traced steps."
        )
    found = {phase: _number(document, *average, key) for phase, key in _PHASES.items()}
    means = {phase: ms for phase, ms in found.items() if ms is not None}
    means["other"] = mean_ms - sum(means.values())
    steps = int(_number(document, "step_time", "global", "window", "steps_analyzed") or 0)
    ranks = int(_number(document, "meta", "world_size") or 1)
    status = str(_get(document, "primary_diagnosis", "status") or "INSUFFICIENT DATA")
    verdict = Finding(
        status=_STATUSES.get(status, status),
        cause=None,
        severity=_SEVERITIES.get(str(_get(document, "primary_diagnosis", "severity")), "info"),
        why=str(_get(document, "primary_diagnosis", "summary") or ""),
        next="",
    )
    on_gpu = _get(document, "step_time", "global", "window", "diagnosis_clock") == "gpu"
    failed = _get(document, "run_context", "run", "status") == "failed"
    return result.Summary(
        schema=result.SCHEMA_VERSION,
        run=RunInfo(
            name=str(_get(document, "meta", "run_name") or name),
            state="failed" if failed else "completed",
            ranks=ranks,
            steps=steps,
            wall_s=_number(document, "duration_s") or 0.0,
            attempts=1,
            source=TRACEML_AI,
            clock="device" if on_gpu else "host",
            warmup_steps=0,
            complete=True,
        ),
        verdict=verdict,
        findings=(verdict,),
        step_time=StepTime(
            diagnosis=verdict,
            steps=steps,
            mean_ms=mean_ms,
            phases={name: PhaseTime(ms, ms / mean_ms, ms, ms, ms) for name, ms in means.items()},
        ),
        ranks=Ranks(ranks, None, None, None, None, (), ()),
        memory=Memory(
            process=_usage(document, "process", "ram_bytes"),
            workers=None,
            gpu=_usage(document, "step_memory", "peak_allocated_bytes"),
        ),
        system=None,
        gpu=None,
        ledger=(),
        locations=(),
        layers=None,
        environment={},
        notes=(),
    )


def _usage(document: dict[str, Any], section: str, key: str) -> Usage | None:
    count = int(_number(document, section, "global", "worst", key, "value") or 0)
    return Usage(0, count, count, count, None) if count else None


def _get(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _number(document: dict[str, Any], *keys: str) -> float | None:
    value = _get(document, *keys)
    return float(value) if isinstance(value, int | float) and value >= 0 else None
