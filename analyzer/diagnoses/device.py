"""TRANSFER-BOUND, and HOST-BOUND by launch overhead: a GPU that waits for its host."""

from collections.abc import Iterator

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses.budget import Budget
from traceml.analyzer.diagnoses.evidence import COMPUTE, SCHEDULED, Evidence, sentences
from traceml.analyzer.formatting import percent
from traceml.analyzer.result import Finding, Severity

_CAUGHT_UP = (
    "select avg(caught_up_forward::int) as idle_after_forward, "
    f"avg(caught_up_backward::int) as idle_after_backward {queries.STEADY}"
)


def transfer_bound(run: Evidence, budget: Budget) -> Iterator[Finding]:
    ms = budget.has("h2d")
    if not run.matters(ms):
        return
    budget.take(ms, "h2d")
    smaller = "Send less, such as uint8 images that are converted on the GPU."
    if run.is_set("loader.pin_memory"):
        advice = f"Copy the next batch on a side stream with non_blocking=True. {smaller}"
    else:
        advice = f"Use pin_memory=True in the DataLoader and copy with non_blocking=True. {smaller}"
    yield run.loss(
        "TRANSFER-BOUND",
        "host_to_device",
        ms,
        f"Copies to the GPU take {run.part(ms)}.",
        advice,
        location=run.location("h2d"),
        sql=queries.mean_step("h2d"),
        phase="h2d",
    )


def launch_overhead(run: Evidence, budget: Budget) -> Iterator[Finding]:
    """On a device's timeline, the time that it idles between kernels counts as compute."""
    compute = run.compute_ms
    if not run.on_gpu or not run.matters(compute):
        return
    busy_ms, empty = run.data.series.select(
        pl.mean("gpu_busy_ms"),
        pl.min_horizontal(pl.mean("caught_up_forward"), pl.mean("caught_up_backward")),
    ).row(0)
    sql = queries.mean_step("gpu_busy", "gpu_idle", "input")
    if busy_ms is None:
        sql = _CAUGHT_UP if empty is not None else queries.system("gpu_util_percent", "cpu_percent")
        readings = run.data.system.filter("steady")["gpu_util_percent"].count()
        if readings >= limits.MIN_GPU_READINGS:
            busy_ms = run.readings.get("gpu_util_percent", 0.0) / 100 * run.wall_ms
    if empty is not None and empty < limits.STARVED_STEPS:
        return
    ms = None
    if busy_ms is not None:
        # Any other phase may be idle throughout, so this is the least that compute can be.
        elsewhere = sum(run.mean.get(phase, 0.0) for phase in ("input", "gc", "other", *SCHEDULED))
        ms = max(run.wall_ms - busy_ms - elsewhere, compute - busy_ms)
        if ms < limits.STARVED_IDLE_SHARE * compute or not run.matters(ms):
            return
        seen = f"it is busy {percent(busy_ms / run.wall_ms)} of the time"
    elif empty is not None:
        seen = f"its queue is empty after forward and backward in {percent(empty)} of steps"
    else:
        return
    loading = run.mean.get("input", 0.0)
    cleared = None
    if "input" in run.mean and loading < (compute / 2 if ms is None else ms):
        cleared = f"The loader is not the main cost ({percent(loading / run.wall_ms)})."
    why = sentences(f"Python cannot feed the GPU: {seen}.", cleared)
    if ms is None:
        # Without the GPU's busy time, there is no telling how much of compute is idle.
        severity: Severity = "critical" if 2 * budget.has(*COMPUTE) > run.wall_ms else "warning"
        yield Finding("HOST-BOUND", "launch_overhead", severity, why, _advice(run), sql=sql)
    elif run.matters(ms := budget.take(ms, *COMPUTE)):
        yield run.loss("HOST-BOUND", "launch_overhead", ms, why, _advice(run), sql=sql)


def _advice(run: Evidence) -> str:
    batch = run.setting("loader.batch_size")
    compiled = run.is_set("model.compiled")
    options = [
        f"a larger batch (it is {batch:.0f})" if batch else "a larger batch",
        'CUDA graphs (mode="reduce-overhead")' if compiled else "torch.compile or CUDA graphs",
        *(() if run.is_set("optimizer.fused") else ["a fused optimizer"]),
    ]
    return f"Try {', '.join(options)}, and fewer .item() calls."
