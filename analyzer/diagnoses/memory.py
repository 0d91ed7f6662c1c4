"""MEMORY CREEP and MEMORY PRESSURE."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses.evidence import Evidence, sentences
from traceml.analyzer.formatting import duration, percent, plural, rank_list, size
from traceml.analyzer.result import Finding, Severity

_BLOCKS = 20
_KEYS = ("attempt", "rank")
_KEPT = (
    "Look for tensors that are kept from step to step, such as a loss or an output added to a "
    "list or a total. Keep .item() or a number instead."
)
# For each cause: whose memory it is, and what to do.
_CREEP = {
    "process": ("The training process's memory", _KEPT),
    "workers": (
        "The loader workers' memory",
        "Look for a cache in the dataset. Keep its index in arrays: each worker slowly copies the "
        "Python lists and dicts that it reads.",
    ),
    "gpu": ("GPU memory in tensors", _KEPT),
}


@dataclass(frozen=True)
class _Leak:
    attempt: int
    rank: int
    first_bytes: float
    last_bytes: float
    rate: float  # bytes per step, or per second in system samples
    onset: float | None


def memory_creep(run: Evidence) -> Iterator[Finding]:
    cells, system = run.data.cells, run.data.system
    if run.steps:
        system = system.filter("steady")
    elif _may_be_starting(run):
        return
    sources = {
        "process": (cells, "rss_bytes") if cells["rss_bytes"].count() else (system, "rss_bytes"),
        "workers": (system, "workers_private_bytes"),
        "gpu": (cells, "gpu_allocated_bytes"),
    }
    for cause, (rows, column) in sources.items():
        used, by_step, settled_at = pl.col(column), rows is cells, 0
        if (rows.select(used.max() - used.min()).item() or 0) < limits.MIN_GROWTH_BYTES:
            continue
        if by_step and cause == "process":
            rows = _without_stale_end(run, rows)
            settled_at = limits.RECEIVING_STEPS if run.setting("loader.num_workers") else 0
        if leaks := _leaks(rows, column, by_step, settled_at):
            yield _creep(run, cause, column, leaks, by_step)


def _may_be_starting(run: Evidence) -> bool:
    """For a run with no steady step. Imports, the model and the data all grow a process."""
    if run.source != "watch":
        return True
    times = pl.col("time_s")
    watched_s = run.data.system.select(times.max() - times.min()).item() or 0
    return run.data.states[-1].state == "running" and watched_s < limits.WATCHED_START_S


def _without_stale_end(run: Evidence, cells: pl.DataFrame) -> pl.DataFrame:
    """The last steps repeat the last reading of the process's size, which looks like a plateau."""
    stale = min(limits.STALE_MS / max(run.wall_ms, 1e-6), limits.STALE_SHARE * run.steps)
    size, step = pl.col("rss_bytes"), pl.col("step")
    return cells.filter(((size != size.last()) | (step <= step.last() - stale)).over(_KEYS))


def _leaks(rows: pl.DataFrame, column: str, by_step: bool, settled_at: int) -> list[_Leak]:
    """Growth before step `settled_at` has to be larger to count."""
    least = limits.MIN_MEMORY_STEPS if by_step else limits.MIN_MEMORY_SAMPLES
    at, used = pl.col("step" if by_step else "time_s"), pl.col(column)
    count = pl.len().over(_KEYS)
    work = pl.coalesce("tokens", "samples") if by_step else pl.lit(0)
    blocks = (
        rows.select(*_KEYS, at, used, work=work.fill_null(0))
        .filter(used > 0)
        .with_columns(block=pl.int_range(pl.len()).over(_KEYS) * _BLOCKS // count, count=count)
        .filter(pl.col("count") >= least)
        .group_by(*_KEYS, "block", maintain_order=True)
        .agg(at=at.first(), low=used.min(), high=used.max(), work=pl.min("work"))
        .group_by(_KEYS, maintain_order=True)
        .agg("at", "low", "high", "work")
        .filter(pl.col("low").list.max() - pl.col("low").list.min() >= limits.MIN_GROWTH_BYTES)
    )
    return [leak for row in blocks.rows() if (leak := _leak(settled_at, *row))]


def _leak(
    settled_at: int,
    attempt: int,
    rank: int,
    at: list[float],
    lows: list[float],
    highs: list[float],
    work: list[float],
) -> _Leak | None:
    # The last reading may be from after the loop, when the job had let go of what it kept.
    if lows[-1] < lows[-2] - limits.MIN_GROWTH_BYTES:
        at, lows, highs = at[:-1], lows[:-1], highs[:-1]
    # What is never given back. A sawtooth leaves this flat but for its last tooth.
    kept = _without_batch_growth(list(accumulate(reversed(lows), min))[::-1], work)
    start = int(limits.MEMORY_SETTLING * (len(kept) - 1))
    growth = kept[-1] - kept[start]
    if growth < max(limits.MIN_GROWTH_BYTES, limits.MIN_GROWTH_SHARE * kept[start]):
        return None
    if growth < limits.ABOVE_SWINGS * max(before - after for before, after in pairwise(lows)):
        return None
    settled = kept[min(bisect_left(at, settled_at), len(kept) - 1)]
    if kept[-1] - settled < limits.MIN_GROWTH_BYTES and growth < limits.RECEIVING_GROWTH_BYTES:
        return None
    if (
        highs[-1] - max(highs[: len(highs) // 2]) < growth / 4
        or max(highs) - highs[-1] > growth / 2
    ):
        return None
    rises = [b - a for a, b in pairwise(kept[start:])]
    rising = [rise > growth / len(rises) / 4 for rise in rises]
    if sum(rising) < limits.MIN_RISES or max(rises) > limits.LARGEST_RISE * growth:
        return None
    # A leak may come in lumps, but a cache stays level for longer than it ever paused.
    stretches = [(up, len(list(group))) for up, group in groupby(rising)]
    pause = max((length for up, length in stretches[1:-1] if not up), default=0)
    if not rising[-1] and stretches[-1][1] > pause + (len(kept) >= _BLOCKS):
        return None
    tail = min(max(len(kept) // 4, pause + 1), len(rises))
    if sum(rises[-tail:]) / tail < limits.STILL_GROWING * growth / len(rises):
        return None
    began = start + rising.index(True)
    if at[-1] <= at[began]:
        return None
    rate = (kept[-1] - kept[began]) / (at[-1] - at[began])
    onset = at[began] if began > start + pause + 1 else None
    return _Leak(attempt, rank, lows[0], highs[-1], rate, onset)


def _without_batch_growth(kept: list[float], work: list[float]) -> list[float]:
    """The levels without the rises that came with larger batches, if a schedule raises those."""
    if work[0] == work[-1] or work != sorted(work):
        return kept
    pairs = zip(pairwise(kept), pairwise(work), strict=False)
    rises = (after - before if old == new else 0.0 for (before, after), (old, new) in pairs)
    return list(accumulate(rises, initial=kept[0]))


def _creep(run: Evidence, cause: str, column: str, leaks: list[_Leak], by_step: bool) -> Finding:
    attempt = max(leak.attempt for leak in leaks)
    leaks = [leak for leak in leaks if leak.attempt == attempt]
    worst = max(leaks, key=lambda leak: leak.rate)
    peers = {s.info.rank: s.info.host for s in run.data.states if s.info.attempt == worst.attempt}
    ranks = tuple(sorted(leak.rank for leak in leaks)) if len(leaks) < len(peers) else ()
    whose, advice = _CREEP[cause]
    what = f"{whose} grew from {size(worst.first_bytes)} to {size(worst.last_bytes)}"
    what += f" on {rank_list(ranks)}" if ranks else ""
    what += f" and keeps growing, by {size(worst.rate)} a {'step' if by_step else 'second'}."
    samples = run.data.system.filter(attempt=worst.attempt, rank=worst.rank)
    if cause == "gpu":
        used, limit, rate = worst.last_bytes, _gpu_total(run), worst.rate
    else:
        usage = _host_usage(samples).tail(1).select("used", "limit").rows()
        used, limit = usage[0] if usage else (worst.last_bytes, run.setting("host.memory_bytes"))
        rate = sum(leak.rate for leak in leaks if peers.get(leak.rank) == peers.get(worst.rank))
    outlook = None
    if limit:
        left_ms = max(limit - used, 0) / rate * (run.wall_ms if by_step else 1e3)
        outlook = f"At that rate it reaches the limit of {size(limit)} in {duration(left_ms)}."
    close = limit and used >= limits.MEMORY_NEAR_LIMIT * limit
    stride = int(run.data.ranks.select(pl.max("last_step") - pl.min("first_step")).item() or 0)
    mib = f"round(max({column}) / 2 ** 20, 1) as mib"
    sql = queries.over_time(mib, stride // _BLOCKS)
    if not by_step:
        sql = (
            f"select rank, min(time_ms) as time_ms, {mib} from (select *, ntile({_BLOCKS}) over "
            f"(order by time_ms) as part from system where attempt = {worst.attempt} and "
            f"rank = {worst.rank}) group by rank, part order by part"
        )
    return Finding(
        "MEMORY CREEP",
        cause,
        "critical" if close else "warning",
        sentences(what, outlook),
        advice,
        ranks=ranks,
        onset_step=int(worst.onset) if by_step and worst.onset is not None else None,
        sql=sql,
    )


def _host_usage(samples: pl.DataFrame) -> pl.DataFrame:
    """Each sample's rank, and memory in use against whichever limit has less room."""
    group_room = pl.col("cgroup_limit_bytes") - pl.col("cgroup_used_bytes")
    host_room = pl.col("host_total_bytes") - pl.col("host_used_bytes")
    in_group = (group_room <= host_room).fill_null(group_room.is_not_null())
    return samples.select(
        "rank",
        in_group=in_group,
        used=pl.when(in_group).then("cgroup_used_bytes").otherwise("host_used_bytes"),
        limit=pl.when(in_group).then("cgroup_limit_bytes").otherwise("host_total_bytes"),
    ).filter(pl.col("used") >= 0, pl.col("limit") > 0)


def _gpu_total(run: Evidence) -> float | None:
    return run.readings.get("gpu_total_bytes") or run.setting("gpu.total_bytes")


def _severity(share: float) -> Severity:
    return "critical" if share >= limits.MEMORY_AT_LIMIT else "warning"


def host_pressure(run: Evidence) -> Iterator[Finding]:
    if run.data.system.is_empty():
        return
    share = pl.col("used") / pl.col("limit")
    full = (
        _host_usage(run.data.system).filter(share >= limits.MEMORY_NEAR_LIMIT).sort(share, "rank")
    )
    if full.is_empty():
        return
    _, in_group, used, limit = full.row(-1)
    whose = "The job's cgroup" if in_group else "The host"
    ranks = tuple(sorted(set(full["rank"])))
    workers = run.setting("loader.num_workers")
    less = (
        f"use fewer than {workers:.0f} loader workers" if workers and workers > 1 else "load less"
    )
    yield Finding(
        "MEMORY PRESSURE",
        "host",
        _severity(used / limit),
        f"{whose} used {size(used)} of its {size(limit)} of memory ({percent(used / limit)}). "
        "At the limit, the kernel kills a process.",
        f"Ask for more memory, or {less} and keep less data in memory.",
        ranks=ranks if len(ranks) < run.data.system["rank"].n_unique() else (),
        sql="select rank, max(cgroup_used_bytes) as cgroup_used_bytes, max(cgroup_limit_bytes) as "
        "cgroup_limit_bytes, max(host_used_bytes) as host_used_bytes, max(host_total_bytes) as "
        "host_total_bytes from system group by rank order by host_used_bytes desc limit 32",
    )


def gpu_pressure(run: Evidence) -> Iterator[Finding]:
    """Reserved memory is no sign: the allocator keeps whatever it has once had."""
    ranks, total = run.data.ranks, _gpu_total(run)
    if not total and not ranks["gpu_peak_bytes"].count():
        return
    peak, retries = (
        ranks.select(pl.max(c)).item() or 0 for c in ("gpu_peak_bytes", "gpu_alloc_retries")
    )
    failed = run.data.events.filter(kind="out_of_memory")
    share = peak / total if total else 0.0
    if share < limits.MEMORY_NEAR_LIMIT and retries < limits.MIN_RETRIES and failed.is_empty():
        return
    pressed = pl.col("gpu_alloc_retries") >= limits.MIN_RETRIES
    if total:
        pressed |= pl.col("gpu_peak_bytes") >= limits.MEMORY_NEAR_LIMIT * total
    culprits = tuple(sorted({*ranks.filter(pressed)["rank"], *failed["rank"]}))
    why = sentences(
        f"Tensors peaked at {size(peak)}"
        + (f" of the GPU's {size(total)} ({percent(share)})." if total else " on the GPU."),
        f"The allocator had to empty its cache {plural(retries, 'time')}." if retries else None,
        f"It ran out of memory {plural(len(failed), 'time')}." if len(failed) else None,
    )
    advice = "Use a smaller batch with gradient accumulation, or activation checkpointing."
    if total and share < limits.MEMORY_NEAR_LIMIT and retries:
        advice += " If memory is fragmented, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    yield Finding(
        "MEMORY PRESSURE",
        "gpu",
        "critical" if len(failed) else _severity(share),
        why,
        advice,
        ranks=culprits if len(culprits) < ranks["rank"].n_unique() else (),
        sql="select rank, max(gpu_peak_bytes) as peak_bytes, max(gpu_reserved_bytes) as "
        "reserved_bytes, max(gpu_alloc_retries) as retries from steps group by rank "
        "order by peak_bytes desc limit 32",
    )
