"""WAIT-HEAVY: time between the steps' real work."""

from collections.abc import Iterator

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses import queries
from traceml.analyzer.diagnoses.budget import Budget
from traceml.analyzer.diagnoses.evidence import COMPUTE, Evidence, sentences
from traceml.analyzer.diagnoses.stalls import Stalls, excess, filling_steps, find_stalls
from traceml.analyzer.formatting import duration, percent, plural, rank_list
from traceml.analyzer.result import Finding

# For each phase: the cause, what happens, and what to do.
_NAMED = {
    "checkpoint": (
        "checkpoint",
        "Saving checkpoints",
        "Save less often, or in the background (torch.distributed.checkpoint.async_save).",
    ),
    "eval": (
        "evaluation",
        "Validation",
        "Validate less often, on fewer samples, or in another job.",
    ),
    "compile": (
        "recompilation",
        "Compiling again after warm-up",
        "Run with TORCH_LOGS=recompiles to see what changes. If it is shapes, pad to a few sizes "
        "or pass dynamic=True to torch.compile.",
    ),
    "gc": (
        "garbage_collection",
        "Python's garbage collector",
        "Remove gc.collect() from the loop if it is there, and call gc.freeze() after set-up. "
        "Keep large data in arrays, not in Python objects.",
    ),
}


def named_waits(run: Evidence, budget: Budget) -> Iterator[Finding]:
    """Checkpoints, validation, garbage collection and recompiles."""
    for phase, (cause, subject, advice) in _NAMED.items():
        ms = budget.has(phase)
        if not run.matters(ms):
            continue
        stalls = find_stalls(run.data.detail, pl.col(f"{phase}_max_ms"))
        if phase in ("gc", "compile") and not run.matters(ms - stalls.hiccup_ms(run) / run.steps):
            continue
        budget.take(ms, phase)
        if phase == "compile":
            ms += _around_compiles(run, budget)
        ranks = _only_on(run, phase)
        alone = ranks and f"Only {rank_list(ranks)} does it, and the others wait."
        if ranks and phase == "eval":
            advice = "Split validation across the ranks, or validate less often."
        what = f"{subject} takes {percent(ms / run.wall_ms)} of the time{_rhythm(run, stalls)}."
        yield run.loss(
            "WAIT-HEAVY",
            cause,
            ms,
            sentences(what, alone or None),
            advice,
            ranks=ranks,
            period_steps=stalls.period,
            location=run.location(phase, ranks),
            sql=queries.slowest(phase),
            phase=phase,
        )


def _around_compiles(run: Evidence, budget: Budget) -> float:
    """Claim what the compiler costs in other phases: its garbage, and a new graph's first run."""
    phases = [phase for phase in ("gc", *COMPUTE) if run.mean.get(phase)]
    plain = run.data.series.filter(pl.col("compile_ms") == 0)
    if not phases or 2 * len(plain) < len(run.data.series):
        return 0.0
    usual = plain.select(pl.mean(f"{phase}_ms").alias(phase) for phase in phases).row(0, named=True)
    return sum(budget.take(run.mean[phase] - (usual[phase] or 0.0), phase) for phase in phases)


def user_code(run: Evidence, budget: Budget) -> Iterator[Finding]:
    """Whatever else the loop does. It takes the model's phases to tell that from training."""
    if not run.compute_known:
        return
    ms = budget.has("other")
    if not run.mean.get("forward"):
        # A compiled function or a model that is no module hides its forward here.
        ms -= run.mean["backward"]
    if not run.matters(ms) or filling_steps(run, "other"):
        return
    stalls = find_stalls(run.data.detail, excess(pl.col("other_ms")))
    if not run.matters(ms - stalls.hiccup_ms(run) / run.steps):
        return
    budget.take(ms, "other")
    what = f"Code outside the loader, the model and the optimizer takes {run.part_in('other', ms)}"
    recurring = 2 * stalls.total_ms > ms * len(run.data.detail)
    what += f"{_rhythm(run, stalls)}." if recurring else "."
    location = run.location("other")
    own_ms, own = max(((t, name) for name, t in run.data.user_phases.rows()), default=(0.0, None))
    cause: str | None = "user_code"
    clue = None
    advice = "Do that work less often, or off the training thread."
    if own_ms >= limits.LOCATION_SHARE * ms:
        clue = f'Your phase "{own}" takes {duration(own_ms)} a step.'
    elif "input" not in run.mean and not location:
        cause, what = None, f"No measured phase explains {run.part(ms)}."
        advice = "Measure the wait for input too. It may be that, logging, or saving."
    elif not location:
        advice = (
            'Find it by wrapping parts of the loop in traceml.phase("name"). A loss that is a '
            'plain function counts here, unless you wrap it in traceml.phase("forward").'
        )
    yield run.loss(
        "WAIT-HEAVY",
        cause,
        ms,
        sentences(what, clue),
        advice,
        period_steps=stalls.period if recurring else None,
        location=location,
        sql=queries.lines("other") if location else queries.slowest("other"),
        phase="other",
    )


def _rhythm(run: Evidence, stalls: Stalls) -> str:
    each = duration(stalls.mean_ms)
    if stalls.period:
        return f": {each} every {stalls.period:,} steps"
    if stalls.count == len(run.data.detail):
        return f": {each} in every step"
    if stalls.count == 1:
        return f": {each}, once" if run.data.width == 1 else ""
    return f": {each} in each of {plural(stalls.count, 'step')}" if stalls.count else ""


def _only_on(run: Evidence, phase: str) -> tuple[int, ...]:
    """The one rank that spends time in a phase, if the others spend next to none."""
    spent = run.data.ranks.group_by("rank").agg(pl.col(f"{phase}_ms").sum()).rows()
    most = max(ms for _, ms in spent)
    ranks = tuple(rank for rank, ms in spent if ms > limits.NO_PART * most)
    return ranks if len(ranks) == 1 < len(spent) else ()
