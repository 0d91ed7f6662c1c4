"""Says what is missing from a run or was left out of it."""

from collections.abc import Iterable, Sequence

from traceml.analyzer.aggregates.frames import Aggregates
from traceml.analyzer.escaping import printable
from traceml.analyzer.formatting import plural, rank_list
from traceml.analyzer.storage.states import RankState, last_attempt, missing_ranks
from traceml.analyzer.storage.store import Store
from traceml.analyzer.storage.tables import IMPORTED, OpenRun
from traceml.format.layout import JOURNAL_DIR

_NAMED_FILES = 5
_COUNTS = ("attempt", "rank", "rows", "last_step")


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_FILES
    named = printable(", ".join(names[:_NAMED_FILES]))  # a file's name may not even be UTF-8
    return named + (f" and {more:,} more" if more > 0 else "")


def losses(store: Store, aggregates: Aggregates, whole: bool) -> list[str]:
    """Why the run is incomplete, if it is. Rows can be counted only when the `whole` was read."""
    counts = zip(*(aggregates.ranks[name] for name in _COUNTS), strict=True)
    return _losses(store, aggregates.states, counts if whole else None)


def left_out(run: OpenRun, whole: bool) -> list[str]:
    """All that the views of a run leave out, for commands that make no summary."""
    query = f"""select attempt, rank, count(*), max(step) from ({run.rows("steps")})
        where step is not null group by attempt, rank"""
    counts = run.connection.execute(query).fetchall() if whole else None
    return _losses(run.store, run.states, counts) + _ignored(run.store, run.states)


def _damage(store: Store) -> list[str]:
    """Files, and parts of files, that could not be read."""
    found = [f"{name} ({why})" for name, why in sorted(store.damaged.items())]
    notes = [f"Left out {plural(len(found), 'damaged file')}: {_listed(found)}."] if found else []
    skipped = [
        f"{reader.damaged_bytes:,} bytes of {JOURNAL_DIR}/{span.journal_name}"
        for span, reader in store.journals.items()
        if reader.damaged_bytes
    ]
    return notes + ([f"Left out as damaged: {_listed(skipped)}."] if skipped else [])


def _losses(
    store: Store, states: Sequence[RankState], counts: Iterable[tuple[int, ...]] | None
) -> list[str]:
    notes = _damage(store)
    if missing_ranks(states) and states[-1].info.source not in IMPORTED:
        notes.append(f"{_coverage(states)} If the run is half-copied, copy the rest.")
    if unknown := sorted({s.info.rank for s in states if s.info.source == "unknown"}):
        notes.append(
            f"ranks/ has no readable file for {rank_list(unknown)}, so the run may be "
            "half-copied, and how it ended is not known."
        )
    if emptied := [f"{table}/" for table in store.emptied]:
        notes.append(f"The files of {_listed(emptied)} are missing: the run is half-copied.")
    found = {(attempt, rank): (rows, last + 1) for attempt, rank, rows, last in counts or ()}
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
        if counts is not None and expected is not None and rows < expected:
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


def _coverage(states: Sequence[RankState]) -> str:
    present, missing = len(last_attempt(states)), missing_ranks(states)
    return (
        f"This covers {present:,} of {present + len(missing):,} ranks: "
        f"there is nothing from {rank_list(missing)}."
    )


def remarks(store: Store, aggregates: Aggregates) -> list[str]:
    """What a reader should know that does not make the run incomplete."""
    notes = []
    states = aggregates.states
    if aggregates.missing_ranks and states[-1].info.source in IMPORTED:
        notes.append(_coverage(states))
    newest = states[-1].info.attempt if states else 0
    counts = zip(*(aggregates.ranks[name] for name in _COUNTS), strict=True)
    ends = sorted((step, rank) for attempt, rank, _, step in counts if attempt == newest)
    # Ranks write at different moments, so those of an unfinished run rarely end on the same step.
    if ends and ends[0][0] < ends[-1][0] and all(s.state == "completed" for s in states):
        short = [rank for step, rank in ends if step < ends[-1][0]]
        notes.append(
            f"Ranks differ in length: {rank_list(sorted(short))} ended before step "
            f"{ends[-1][0]:,}, the earliest at step {ends[0][0]:,}."
        )
    notes += _ignored(store, states)
    return notes + list(dict.fromkeys(note for state in states for note in state.info.notes))


def _ignored(store: Store, states: Sequence[RankState]) -> list[str]:
    running = {(s.info.attempt, s.info.rank) for s in states if s.state == "running"}
    torn = [
        f"{reader.torn_bytes:,} bytes of {JOURNAL_DIR}/{span.journal_name}"
        for span, reader in store.journals.items()
        if reader.torn_bytes and span[:2] not in running
    ]
    notes = [f"Left out a torn last write: {_listed(torn)}."] if torn else []
    if store.strays:
        count = plural(len(store.strays), "stray file")
        notes.append(f"Ignored {count}: {_listed(store.strays)}.")
    return notes
