"""Says what is missing from a run or was left out of it."""

from collections.abc import Sequence

from traceml.analyzer.aggregates import Aggregates
from traceml.analyzer.render.plain import plural, rank_list
from traceml.analyzer.states import last_attempt
from traceml.analyzer.store import Store
from traceml.analyzer.tables import IMPORTED
from traceml.trace.layout import JOURNAL_DIR

_NAMED_FILES = 5


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_FILES
    return ", ".join(names[:_NAMED_FILES]) + (f" and {more:,} more" if more > 0 else "")


def damage(store: Store) -> list[str]:
    """Files, and parts of files, that could not be read."""
    found = [f"{name} ({why})" for name, why in sorted(store.damaged.items())]
    notes = [f"Left out {plural(len(found), 'damaged file')}: {_listed(found)}."] if found else []
    skipped = [
        f"{reader.damaged_bytes:,} bytes of {JOURNAL_DIR}/{span.journal_name}"
        for span, reader in store.journals.items()
        if reader.damaged_bytes
    ]
    return notes + ([f"Left out as damaged: {_listed(skipped)}."] if skipped else [])


def losses(store: Store, aggregates: Aggregates, whole: bool) -> list[str]:
    """Why the run is incomplete, if it is. Rows can be counted only when the `whole` was read."""
    notes = damage(store)
    states = aggregates.states
    if aggregates.missing_ranks and states[-1].info.source not in IMPORTED:
        notes.append(f"{_coverage(aggregates)} If the run is half-copied, copy the rest.")
    if unknown := sorted({s.info.rank for s in states if s.info.source == "unknown"}):
        notes.append(
            f"ranks/ has no readable file for {rank_list(unknown)}, so the run may be "
            "half-copied, and how it ended is not known."
        )
    counts = aggregates.ranks.select("attempt", "rank", "rows", "last_step").rows()
    found = {(attempt, rank): (rows, last + 1) for attempt, rank, rows, last in counts}
    dropped: dict[int, int] = {}
    absent: dict[int, int] = {}
    for state in states:
        info = state.info
        lost = max(info.dropped_rows, state.heartbeat.dropped_rows if state.heartbeat else 0)
        rows, numbered = found.get((info.attempt, info.rank), (0, 0))
        expected = info.step_rows
        if expected is None and info.source not in IMPORTED:
            expected = max(numbered, ((state.heartbeat and state.heartbeat.step) or 0) - 1) - lost
        if lost:
            dropped[info.rank] = dropped.get(info.rank, 0) + lost
        if whole and expected is not None and rows < expected:
            absent[info.rank] = absent.get(info.rank, 0) + expected - rows
    if absent:
        notes.append(
            f"Missing {plural(sum(absent.values()), 'recorded step')} of "
            f"{rank_list(sorted(absent))}: the run is half-copied or damaged."
        )
    if dropped:
        notes.append(
            f"The recorder dropped {plural(sum(dropped.values()), 'row')} on "
            f"{rank_list(sorted(dropped))}, because it could not write them."
        )
    return notes


def _coverage(aggregates: Aggregates) -> str:
    present = len(last_attempt(aggregates.states))
    return (
        f"This covers {present:,} of {present + len(aggregates.missing_ranks):,} ranks: "
        f"there is nothing from {rank_list(aggregates.missing_ranks)}."
    )


def remarks(store: Store, aggregates: Aggregates) -> list[str]:
    """What a reader should know that does not make the run incomplete."""
    notes = []
    states = aggregates.states
    if aggregates.missing_ranks and states[-1].info.source in IMPORTED:
        notes.append(_coverage(aggregates))
    last = aggregates.ranks.filter(attempt=states[-1].info.attempt if states else 0)
    ends = sorted(last.select("last_step", "rank").rows())
    # Ranks write at different moments, so those of an unfinished run rarely end on the same step.
    if ends and ends[0][0] < ends[-1][0] and all(s.state == "completed" for s in states):
        short = [rank for step, rank in ends if step < ends[-1][0]]
        notes.append(
            f"Ranks differ in length: {rank_list(sorted(short))} ended before step "
            f"{ends[-1][0]:,}, the earliest at step {ends[0][0]:,}."
        )
    running = {(s.info.attempt, s.info.rank) for s in states if s.state == "running"}
    torn = [
        f"{reader.torn_bytes:,} bytes of {JOURNAL_DIR}/{span.journal_name}"
        for span, reader in store.journals.items()
        if reader.torn_bytes and span[:2] not in running
    ]
    if torn:
        notes.append(f"Left out a torn last write: {_listed(torn)}.")
    if store.strays:
        count = plural(len(store.strays), "stray file")
        notes.append(f"Ignored {count}: {_listed(store.strays)}.")
    return notes + list(dict.fromkeys(note for state in states for note in state.info.notes))
