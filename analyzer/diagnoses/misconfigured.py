"""MISCONFIGURED: a setting that slows the job."""

from collections.abc import Iterator

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import cores, sql
from traceml.analyzer.diagnoses.evidence.budget import Budget
from traceml.analyzer.diagnoses.evidence.run import Evidence
from traceml.analyzer.result import Finding

# Aids to debugging that slow every step: key, value, cause, why, what to do.
_DEBUG_SETTINGS = (
    (
        "torch.anomaly_mode",
        "true",
        "anomaly_mode",
        "Autograd's anomaly detection is on. It records a traceback for every operation and checks "
        "every gradient.",
        "Remove torch.autograd.set_detect_anomaly(True), or detect_anomaly, unless you are "
        "hunting a NaN.",
    ),
    (
        "env.CUDA_LAUNCH_BLOCKING",
        "1",
        "cuda_launch_blocking",
        "CUDA_LAUNCH_BLOCKING=1 makes Python wait for every kernel.",
        "Unset CUDA_LAUNCH_BLOCKING unless you are hunting a CUDA error.",
    ),
)
_BINDING = ("env.KMP_AFFINITY", "env.OMP_PROC_BIND", "env.GOMP_CPU_AFFINITY")


def debug_settings(run: Evidence, budget: Budget) -> Iterator[Finding]:
    for key, value, cause, why, advice in _DEBUG_SETTINGS:
        applies = "CUDA" not in key or run.on_gpu
        if applies and run.data.environment.get(key) == value:
            yield Finding("MISCONFIGURED", cause, "warning", why, advice, sql=sql.settings(key))


def pinned_workers(run: Evidence, budget: Budget) -> Iterator[Finding]:
    if "workers_cores" not in run.readings:
        return
    samples = run.data.system.filter("steady", pl.col("workers") > 1)
    workers, spread, load = samples.select(
        pl.max("workers"),
        pl.median("workers_cores"),
        (pl.col("workers_cpu_percent") + pl.col("workers_runqueue_percent").fill_null(0)).mean(),
    ).row(0)
    # OpenMP's binding pins the training process too, and the workers inherit that.
    bound = any(key in run.data.environment for key in _BINDING)
    available = run.setting("host.cores") if bound else run.cores
    if spread != 1 or available is None or available < 2:
        return
    why = f"All {workers:.0f} loader workers are pinned to one core, of {available:g}."
    advice = "Widen their affinity with os.sched_setaffinity in worker_init_fn"
    advice += ", or unset OpenMP's thread binding." if bound else "."
    query = sql.readings(run, "workers", "workers_cores", "workers_cpu_percent", "cpu_limit_cores")
    # On more cores they would get through as many times the work as they now ask for.
    gain = min(workers, available, (load or 0) / 100)
    ms = min(budget.has("input"), run.wall_ms * (1 - 1 / max(gain, 1)))
    if run.matters(ms):
        why += f" Training waits for them for {run.part(run.mean['input'])}."
        query = sql.together(query, sql.mean_step("input"))
        budget.take(ms, "input")
        yield run.loss(
            "MISCONFIGURED", "worker_affinity", ms, why, advice, sql=query, phase="input"
        )
    else:
        yield Finding("MISCONFIGURED", "worker_affinity", "info", why, advice, sql=query)


def thread_count(run: Evidence, budget: Budget) -> Iterator[Finding]:
    threads = cores.excess_threads(run)
    if not threads or not run.cores or threads < limits.TOO_MANY_THREADS * run.cores:
        return
    if not any(finding.cause == "cpu_contention" for finding in budget.findings):
        why, advice = cores.about_threads(run, threads, run.cores)
        query = sql.settings("torch.threads", "cpu.limit_cores")
        yield Finding("MISCONFIGURED", "num_threads", "warning", why, advice, sql=query)
