"""HOST-BOUND by contention for cores, and MISCONFIGURED."""

from collections.abc import Iterator

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses.budget import WAITING, Budget
from traceml.analyzer.diagnoses.evidence import COMPUTE, Evidence, sentences
from traceml.analyzer.diagnoses.growth import Growth
from traceml.analyzer.formatting import percent, plural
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
CONTENTION_ADVICE = "Stop what else runs on these cores, or give the job more of them."
_BINDING = ("env.KMP_AFFINITY", "env.OMP_PROC_BIND", "env.GOMP_CPU_AFFINITY")
_CONTENTION_SQL = queries.system(
    "thread_cpu_percent", "thread_runqueue_percent", "cpu_limit_cores", "cpu_throttled_percent"
)


def debug_settings(run: Evidence) -> Iterator[Finding]:
    for key, value, cause, why, advice in _DEBUG_SETTINGS:
        applies = "CUDA" not in key or run.on_gpu
        if applies and run.data.environment.get(key) == value:
            yield Finding("MISCONFIGURED", cause, "warning", why, advice, sql=queries.settings(key))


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
    cores = run.setting("host.cores") if bound else run.cores
    if spread != 1 or cores is None or cores < 2:
        return
    why = f"All {workers:.0f} loader workers are pinned to one core, of {cores:g}."
    advice = "Widen their affinity with os.sched_setaffinity in worker_init_fn"
    advice += ", or unset OpenMP's thread binding." if bound else "."
    sql = queries.system("workers", "workers_cores", "workers_cpu_percent", "cpu_limit_cores")
    # On more cores they would get through as many times the work as they now ask for.
    gain = min(workers, cores, (load or 0) / 100)
    ms = min(budget.has("input"), run.wall_ms * (1 - 1 / max(gain, 1)))
    if run.matters(ms):
        why += f" Training waits for them for {run.part(budget.has('input'))}."
        budget.take(ms, "input")
        yield run.loss("MISCONFIGURED", "worker_affinity", ms, why, advice, sql=sql, phase="input")
    else:
        yield Finding("MISCONFIGURED", "worker_affinity", "info", why, advice, sql=sql)


def lost_to_loader(run: Evidence) -> float:
    """The share of compute that is a wait for cores, if a loader that is behind has filled them."""
    waiting, running, theirs = map(run.share, ("thread_runqueue", "thread_cpu", "workers_cpu"))
    if run.on_gpu or not run.cores or not theirs > running > 0 or _excess_threads(run):
        return 0.0
    spare = run.cores - (theirs + run.share("cpu")) * run.local_ranks
    behind = run.matters(run.mean.get("input", 0.0))
    return waiting / (waiting + running) if behind and spare < limits.IDLE_CORE else 0.0


def rising_contention(run: Evidence, where: pl.Expr, growth: Growth) -> tuple[float, float] | None:
    """The wait for a core elsewhere and `where`, if its rise explains most of the growth."""
    if run.on_gpu or growth.phase not in COMPUTE or "thread_runqueue_percent" not in run.readings:
        return None
    wait = pl.col("thread_runqueue_percent") / 100
    samples = run.data.system.filter("steady")
    usual, then = samples.select(
        usual=wait.filter(~where).median(), then=wait.filter(where).median()
    ).row(0)
    if usual is None or then is None:
        return None
    # Work takes 1 / (1 - wait) times as long as it would alone.
    half = 1 + growth.extra_ms / growth.before_ms / 2
    return (usual, then) if 1 - usual >= (1 - then) * half else None


def _excess_threads(run: Evidence) -> float | None:
    """PyTorch's threads in each rank, if there are more than the cores can run."""
    threads = run.setting("torch.threads") or 1
    # A GPU job leaves its pool of threads asleep.
    pool = threads > 1 and not run.on_gpu
    return threads if pool and run.cores and threads * run.local_ranks > run.cores else None


def cpu_contention(run: Evidence, budget: Budget) -> Iterator[Finding]:
    if lost_to_loader(run):
        return
    threads, cores, ranks = _excess_threads(run), run.cores, run.local_ranks
    waiting, running, throttled = map(run.share, ("thread_runqueue", "thread_cpu", "cpu_throttled"))
    workers = round(run.readings.get("workers", 0))
    at_quota = throttled >= limits.THROTTLED_PERIODS
    reason, advice = None, CONTENTION_ADVICE
    if threads and cores:
        each = f" in each of {ranks} ranks" if ranks > 1 else ""
        reason = f"PyTorch runs {threads:.0f} threads{each} on {_cores(cores)}."
        fitting = max(int(cores / ranks), 1)
        advice = f"Set OMP_NUM_THREADS={fitting}, or call torch.set_num_threads({fitting})."
    elif at_quota:
        reason = f"The job hit its CPU quota in {percent(throttled)} of scheduling periods."
        advice = "Raise the CPU quota, or use fewer threads and loader workers."
    elif cores and ranks > cores:
        reason = f"{ranks:,} ranks share {_cores(cores)}."
        advice = "Run fewer ranks on a host, or give the job more cores."
    elif cores and workers * ranks >= cores and 2 * run.share("workers_cpu") >= waiting:
        reason = f"It shares {_cores(cores)} with {plural(workers * ranks, 'loader worker')}."
        advice = "Use fewer loader workers, or give the job more cores."
    ms = 0.0
    phases = [*COMPUTE, WAITING]
    if not threads:
        # Neighbours slow every phase. One that is a finding of its own keeps its part of the wait.
        phases += [phase for phase in ("input", "other") if not run.matters(budget.has(phase))]
    least = limits.CONTENDED if threads or at_quota else limits.CONTENDED_BY_OTHERS
    if waiting >= least and not run.on_gpu and (threads or budget.has_contention):
        share = waiting / (waiting + running)
        if threads and run.share("cpu") > running:
            # Threads that outnumber the cores also wait for each other, asleep.
            share = max(share, 1 - running)
        most = min(1 - running, waiting * (threads or 1))
        ms = min(share * budget.has(*phases), most * run.wall_ms)
    elif waiting >= least and run.on_gpu and _starved(run):
        ms = min(waiting * run.wall_ms, budget.has(*COMPUTE))
    if run.matters(ms):
        budget.take(ms, *phases)
        why = f"The training thread spends {percent(waiting)} of its time waiting for a core."
        why = sentences(why, reason)
        yield run.loss("HOST-BOUND", "cpu_contention", ms, why, advice, sql=_CONTENTION_SQL)
    elif threads and cores and reason and threads >= limits.TOO_MANY_THREADS * cores:
        sql = queries.settings("torch.threads", "cpu.limit_cores")
        yield Finding("MISCONFIGURED", "num_threads", "warning", reason, advice, sql=sql)


def _starved(run: Evidence) -> bool:
    """Whether the GPU runs out of work. If not, its host has time to lose."""
    empty = run.data.series.select(pl.mean("caught_up_backward")).item()
    return empty is not None and bool(empty >= limits.STARVED_STEPS)


def _cores(count: float) -> str:
    return f"{count:.3g} core" + ("" if count == 1 else "s")
