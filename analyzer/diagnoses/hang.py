"""HANG: which rank stopped first, where, and who was only waiting for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence.budget import Budget
from traceml.analyzer.diagnoses.evidence.run import COMPUTE, Evidence, phase_name, sentences
from traceml.analyzer.formatting import duration, rank_list
from traceml.analyzer.result import Finding
from traceml.analyzer.storage.states import RankState, last_attempt
from traceml.format.layout import Heartbeat
from traceml.format.schema import PHASES

# A rank that Ctrl-C or a timeout broke into has its wait in the step that failed.
_SQL = (
    "select rank, state, open_step, open_phase, open_phase_ms + coalesce(silent_ms, 0) as "
    "quiet_ms, open_location, failed_phase_ms from ranks left join (select attempt, rank, "
    "max({phase}_ms) as failed_phase_ms from steps where status = 'error' group by all) "
    "using (attempt, rank) where attempt = (select max(attempt) from ranks) "
    "order by rank = {rank} desc, open_phase = 'sync', rank limit 32"
)
_ADVICE = {
    "input": "Look for a read with no timeout or a stuck loader worker. DataLoader(timeout=...) "
    "turns the wait into an error.",
    "sync": "Check that every rank calls the same collectives in the same order, then the network.",
    "checkpoint": "Check the storage, and that every rank takes part in a distributed save.",
}
_INTERRUPTION = re.compile(r"KeyboardInterrupt|time(d ?)?out", re.I)
UNEVEN_ADVICE = (
    "Give every rank the same number of batches (DistributedSampler does), or run the loop inside "
    "DDP's join()."
)


@dataclass(frozen=True)
class _Stuck:
    rank: int
    beat: Heartbeat
    quiet_s: float
    silent: bool  # the whole process stands still
    phase: str | None  # None if its last heartbeat came too early to tell

    @property
    def sql(self) -> str:
        return _SQL.format(rank=self.rank, phase=self.phase if self.phase in PHASES else "wall")


def short_of_batches(states: list[RankState]) -> tuple[tuple[int, ...], str] | None:
    """The ranks that ran to their end while others still had batches, and a sentence on it."""
    going = [s.heartbeat.batches for s in states if s.heartbeat and s.state != "completed"]
    done = {
        s.info.rank: s.heartbeat.batches for s in states if s.heartbeat and s.state == "completed"
    }
    short = tuple(rank for rank, batches in done.items() if going and batches < max(going))
    if not short:
        return None
    counts = f"after {done[short[0]]:,} batches, while others went on to batch {max(going):,}"
    return short, f"{rank_list(short)} finished {counts}."


def hang(run: Evidence, budget: Budget) -> Iterator[Finding]:
    if found := _hang(run):
        yield found


def _hang(run: Evidence) -> Finding | None:
    states = last_attempt(run.data.states)
    live = [s for s in states if s.state != "completed" and s.info.source != "unknown"]
    if not live or run.source == "watch":
        return None
    usual_s = (run.data.series.select(pl.median("wall_ms")).item() or 0.0) / 1e3
    limit_s = max(limits.HANG_S, limits.HANG_STEPS * usual_s)
    known_s = _slowest_finished(run)
    live = [_rewound(run, state, known_s) for state in live]
    stuck = [found for state in live if (found := _stuck(state, limit_s, known_s))]
    if not stuck:
        return None
    working = [rank for rank in stuck if rank.phase != "sync"]
    rest = [state for state in states if state.info.rank not in {rank.rank for rank in stuck}]
    if not working and any(state.state == "running" or _busy(state) for state in rest):
        return None  # they wait for a rank that is still at work
    if not working and any(state.info.failure for state in rest):
        return None  # they wait for a rank that crashed, which is the cause
    if not working and rest:
        return _abandoned(states, stuck, rest)

    # Clocks differ between hosts, so counts say who is behind.
    def progress(rank: _Stuck) -> tuple[int, int, bool]:
        return rank.beat.collectives, rank.beat.step or 0, rank.phase in COMPUTE

    suspects = working or stuck
    first = min(suspects, key=progress)
    if not working and len({rank.beat.batches for rank in stuck}) > 1:
        first = min(stuck, key=lambda rank: rank.beat.batches)
        culprits = [rank for rank in stuck if rank.beat.batches == first.beat.batches]
    else:
        culprits = [rank for rank in suspects if progress(rank) == progress(first)]
    waiting = [rank.rank for rank in stuck if rank not in culprits]
    everyone = len(culprits) == len(states) > 1
    ranks = () if everyone else tuple(rank.rank for rank in culprits)
    phase = first.phase if all(rank.phase == first.phase for rank in culprits) else None
    if run.on_gpu and phase in (*COMPUTE, "h2d", "other") and not waiting:
        phase = None  # a stuck device shows wherever the host next waits for it
    who = "every rank" if everyone else rank_list(ranks) if len(states) > 1 else "the job"
    where = f" in {phase_name(phase)}" if phase else ""
    what = f"{who} made no progress for {duration(first.quiet_s * 1e3)}{where}"
    what += f", {'at' if first.phase else 'soon after'} step {first.beat.step:,}."
    advice = _ADVICE.get(phase or "", "Read its stack in the `ranks` view, in `open_stack`.")
    aside = None
    if first.silent:
        aside = "Its process fell silent: it is stopped or dead, or native code holds the GIL."
        advice = "If the process still exists, `py-spy dump --native --pid PID` shows where it is."
    elif not working and first.beat.batches < (most := max(rank.beat.batches for rank in stuck)):
        aside = f"It had {first.beat.batches:,} batches, while others went on to batch {most:,}."
        advice = UNEVEN_ADVICE
    elif phase in ("checkpoint", "eval") and not known_s[phase]:
        aside = "It is the first time in that phase, which may only be slow."
    others = f"{rank_list(waiting)} only waited." if waiting else None
    return Finding(
        "HANG",
        phase,
        "critical",
        sentences(what, aside, others),
        advice,
        lost_s=first.quiet_s,
        ranks=ranks,
        onset_step=first.beat.step,
        location=first.beat.location if first.phase else None,
        sql=first.sql,
        phase=phase,
    )


def _slowest_finished(run: Evidence) -> dict[str, float]:
    """The longest that each phase has taken in a step that ended well, in seconds."""
    data = run.data
    longest = [f"{phase}_max_ms" for phase in PHASES]
    sources = (
        data.ranks.filter(errors=0).select(longest),
        data.series.select(longest),
        data.warmup.select(f"{phase}_ms" for phase in PHASES),
    )
    columns = zip(*(frame.max().row(0) for frame in sources), strict=True)
    return {
        phase: max(ms or 0.0 for ms in column) / 1e3
        for phase, column in zip(PHASES, columns, strict=True)
    }


def _rewound(run: Evidence, state: RankState, known_s: dict[str, float]) -> RankState:
    """A rank as it was when Ctrl-C or a timeout broke into it, going by the step that failed."""
    error, beat = state.info.failure, state.heartbeat
    if error is None or beat is None or not _INTERRUPTION.search(f"{error.type} {error.message}"):
        return state
    rows = run.data.ranks.filter(attempt=state.info.attempt, rank=state.info.rank, errors=1)
    if rows.is_empty():
        return state
    # A step's `eval` is the sum of many batches, and no sign that any of them stood still.
    took = {p: rows[f"{p}_max_ms"][0] or 0.0 for p in PHASES if p != "eval"}
    phase = max(took, key=lambda phase: took[phase] / 1e3 - known_s[phase])
    us = int(took[phase] * 1e3)
    beat = replace(beat, step=error.step, phase=phase, phase_us=us, location=error.location)
    return replace(state, heartbeat=beat)


def _stuck(state: RankState, limit_s: float, known_s: dict[str, float]) -> _Stuck | None:
    beat = state.heartbeat
    if beat is None or beat.step is None:
        return None  # start-up takes as long as it takes
    silent = (state.silent_s or 0.0) >= limits.SILENT_S
    quiet_s = beat.phase_us / 1e6 + (state.silent_s or 0.0)
    # A process that froze between two heartbeats had moved on from where the first one saw it.
    phase = None if silent and beat.phase_us < limits.STAYING_US else beat.phase
    before_s = known_s.get(phase, 0.0) if phase else max(known_s.values())
    if phase == "compile":
        limit_s = max(limit_s, limits.COMPILE_S)
    elif state.state == "running" and not any(known_s.values()):
        limit_s = max(limit_s, limits.FIRST_STEP_S)
    if quiet_s < limit_s or quiet_s <= limits.HANG_MARGIN * before_s:
        return None
    return _Stuck(state.info.rank, beat, quiet_s, silent, phase)


def _busy(state: RankState) -> bool:
    """Whether a rank that is not stuck was at work, rather than waiting, when it was killed."""
    return (
        state.state == "killed" and state.heartbeat is not None and state.heartbeat.phase != "sync"
    )


def _abandoned(states: list[RankState], stuck: list[_Stuck], rest: list[RankState]) -> Finding:
    """Ranks wait in a collective for others that have ended."""
    first = max(stuck, key=lambda rank: rank.quiet_s)
    gone = tuple(state.info.rank for state in rest if state.state != "killed")
    reason = f"{rank_list(gone)} had already ended." if gone else None
    advice = _ADVICE["sync"]
    if uneven := short_of_batches(states):
        (gone, reason), advice = uneven, UNEVEN_ADVICE
    waiting = rank_list([rank.rank for rank in stuck])
    what = f"{waiting} waited {duration(first.quiet_s * 1e3)} in a collective"
    return Finding(
        "HANG",
        "sync",
        "critical",
        sentences(f"{what}, at step {first.beat.step:,}.", reason),
        advice,
        lost_s=first.quiet_s,
        ranks=gone,
        onset_step=first.beat.step,
        location=first.beat.location,
        sql=first.sql,
        phase="sync",
    )
