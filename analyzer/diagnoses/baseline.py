"""COMPUTE-BOUND and INSUFFICIENT DATA: what there is to say when no rule finds a loss."""

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses.evidence import COMPUTE, Evidence, phase_name, sentences
from traceml.analyzer.diagnoses.stalls import excess, filling_steps, find_stalls
from traceml.analyzer.formatting import duration, percent, plural, rank_list
from traceml.analyzer.result import Finding

_STATUS = "INSUFFICIENT DATA"
_ROWS = "select attempt, rank, count(*) as steps from steps group by all order by all limit 32"


def compute_bound(run: Evidence) -> Finding:
    largest = max(COMPUTE, key=lambda phase: run.mean.get(phase, 0.0))
    share = percent(run.mean[largest] / run.wall_ms)
    what = f"The model and the optimizer take {run.part(run.compute_ms)}"
    what += f", {phase_name(largest)} alone {share}."
    rest = {phase: ms for phase, ms in run.mean.items() if phase not in COMPUTE}
    runner_up = max(rest, key=rest.__getitem__, default=None)
    aside = None
    if filling := filling_steps(run, "input") or filling_steps(run, "other"):
        aside = f"Only the first {filling:,} steps lost time outside them, as when a cache fills."
    elif runner_up and run.matters(rest[runner_up] / limits.LESSER_SHARE):
        next_share = percent(rest[runner_up] / run.wall_ms)
        aside = f"Next is the time in {phase_name(runner_up)}, {next_share}."
    options = [
        largest == "optimizer" and not run.is_set("optimizer.fused") and "a fused optimizer",
        run.on_gpu and "mixed precision",
        not run.is_set("model.compiled") and "torch.compile",
    ]
    ideas = " or ".join(option for option in options if isinstance(option, str))
    advice = sentences(
        ideas and f"To go faster, make the model cheaper: try {ideas}.",
        "`traceml deep` shows the cost of each layer." if run.data.layers.is_empty() else None,
    )
    sql = queries.mean_step(*(phase for phase, ms in run.mean.items() if ms))
    advice = advice or "To go faster, start with the costliest layers."
    return Finding(
        "COMPUTE-BOUND", largest, "info", sentences(what, aside, _on_ranks(run)), advice, sql=sql
    )


def _on_ranks(run: Evidence) -> str | None:
    if run.is_set("strategy.hidden_sync"):
        return "Waiting for other ranks may be hidden in these phases."
    own = run.data.cells.group_by("rank").agg(pl.mean("own_ms")).sort("own_ms", "rank")
    if len(own) < 2:
        return None
    (_, next_ms), (slowest, most_ms) = own.tail(2).rows()
    if run.wanders and run.matters(most_ms - next_ms):
        lag = duration(most_ms - next_ms)
        return f"Rank {slowest} works {lag} longer, which can be chance in a short run on a CPU."
    return "No rank stands out as a straggler."


def no_phases(run: Evidence) -> Finding:
    what = f"Steps take {duration(run.wall_ms)}, but the model's part in that was not measured."
    stalls = find_stalls(run.data.detail, excess(pl.col("wall_ms")))
    aside = None
    if stalls.period and run.matters(stalls.total_ms / len(run.data.detail)):
        aside = f"Every {stalls.period:,} steps, one takes {duration(stalls.mean_ms)} longer."
    if run.source == "table":
        advice = "Add input_ms, forward_ms and backward_ms, or record the job with `traceml run`."
    elif run.source == "profiler":
        advice = "Profile a training loop with CPU activity on, or record it with `traceml run`."
    else:
        advice = 'Record in auto mode, or mark traceml.phase("forward") and "backward" yourself.'
    period = stalls.period if aside else None
    why, sql = sentences(what, aside), queries.slowest("wall")
    return Finding(_STATUS, "phases", "info", why, advice, period_steps=period, sql=sql)


def few_steps(run: Evidence) -> Finding:
    last = run.data.states[-1] if run.data.states else None
    running = last is not None and last.state == "running"
    if run.source == "watch":
        why = "`traceml watch` samples the system and sees no steps."
        sql = queries.system("cpu_percent", "host_cpu_percent", "rss_bytes", "gpu_util_percent")
        advice = "Record with `traceml run` to see where the time of a step goes."
        return Finding(_STATUS, "steps", "info", why, advice, sql=sql)
    least = limits.MIN_CHOSEN_STEPS if run.source == "profiler" else limits.MIN_STEPS
    advice = "Wait for more steps." if running else "Record more steps: a few dozen are enough."
    location = None
    if run.steps and run.wall_ms <= 0:
        why, advice = "Every step took no time.", "Check the unit of the step times."
    elif run.steps:
        why = f"{plural(run.steps, 'step')} after warm-up cannot show what is typical; {least} can."
        # Where the model was not measured, `other` includes it.
        known = [phase for phase in run.mean if phase != "other" or run.compute_known]
        if top := max(known, key=run.mean.__getitem__, default=None):
            why += f" So far, {run.part(run.mean[top])} is in {phase_name(top)}."
    elif not run.data.ranks.is_empty():
        why = "No step has finished without an error since warm-up."
    else:
        why = "The job has not finished a step yet." if running else "No step was recorded."
        location = last.heartbeat.location if last and last.heartbeat else None
        if last and last.state == "completed":
            advice = "A step ends with optimizer.step(). Without one, use traceml.trace_step()."
    return Finding(_STATUS, "steps", "info", why, advice, location=location, sql=_ROWS)


def absent_ranks(run: Evidence) -> Finding | None:
    """Ranks of the last attempt that left no files, or no steps where others did."""
    data = run.data
    if not data.states:
        return None
    attempt = data.states[-1].info.attempt
    known = {state.info.rank for state in data.states if state.info.attempt == attempt}
    seen = set(data.ranks.filter(pl.col("attempt") == attempt, pl.col("steps") > 0)["rank"])
    absent = sorted({*data.missing_ranks, *(known - seen if seen and run.enough_steps else ())})
    if not absent:
        return None
    total = len(known.union(absent))
    why = f"This rests on {total - len(absent):,} of {total:,} ranks: no data from "
    advice = "Put the files of all ranks in one folder. A straggler may be among the missing."
    return Finding(_STATUS, "ranks", "info", f"{why}{rank_list(absent)}.", advice, sql=_ROWS)
