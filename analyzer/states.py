"""Decides whether each rank is running or has ended, which a killed rank cannot say itself."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from traceml.analyzer.aggregates import RankState
from traceml.analyzer.folder import is_url
from traceml.analyzer.result import State
from traceml.analyzer.store import Store
from traceml.trace.layout import JOURNAL_DIR, Heartbeat, LaunchInfo, RankInfo, Span

# A live rank writes twice a second. This allows for shared folders that are slow to show it.
_FRESH_S = 30.0
# How long a journal must stay the same to show that nothing writes to it.
_STILL_S = 1.2
_COPY_NOTE = "This is a copy of a run that is still going, so it ends where it was copied."


def rank_states(store: Store) -> tuple[RankState, ...]:
    infos = {(info.attempt, info.rank): info for info in store.ranks}
    for attempt, rank in store.seen - infos.keys():
        infos[attempt, rank] = RankInfo(attempt, rank, source="unknown", state="killed")
    beats = {key: info.heartbeat for key, info in infos.items()}
    journals = {}
    for span, reader in sorted(store.journals.items()):
        journals[span[:2]] = span
        known = beats[span[:2]]
        if reader.heartbeat and (known is None or known.time_us < reader.heartbeat.time_us):
            beats[span[:2]] = reader.heartbeat
    return tuple(_state(store, infos[key], beats[key], journals.get(key)) for key in sorted(infos))


def _state(store: Store, info: RankInfo, beat: Heartbeat | None, journal: Span | None) -> RankState:
    launch = store.launches.get(info.launch or "")
    end_us = launch.end_us if launch else None
    state = info.state
    if state == "running" and not _alive(store, info, beat, journal, end_us):
        state = "killed"
    until_us = time.time_ns() // 1000 if state == "running" else end_us
    silent_s = None
    if beat and until_us and state in ("running", "killed"):
        silent_s = max(0.0, (until_us - beat.time_us) / 1e6)
    if state == "running" and journal and (still_s := _still_s(store, journal)) is not None:
        silent_s = min(silent_s or 0.0, max(0.0, still_s))  # its host's clock may be behind ours
        if silent_s > _STILL_S and _writes_elsewhere(store, info):
            info, silent_s = replace(info, notes=(*info.notes, _COPY_NOTE)), None
    return RankState(info, state, beat, silent_s, launch.exit_code if launch else None)


def _alive(
    store: Store, info: RankInfo, beat: Heartbeat | None, journal: Span | None, end_us: int | None
) -> bool:
    from traceml.trace.liveness import is_local, runs_here  # finished runs do without psutil

    last_us = beat.time_us if beat else info.start_us or 0
    if end_us is not None and last_us <= end_us:
        return False
    if runs_here(info):
        return True
    if not is_local(info) and abs(time.time() - last_us / 1e6) < _FRESH_S:
        return True
    # Its host's clock may be wrong, or it may be in a container where process ids differ.
    return journal is not None and _grows(store, journal)


def _writes_elsewhere(store: Store, info: RankInfo) -> bool:
    """Whether a live rank of this host has its journal in another folder than this one."""
    import psutil

    from traceml.trace.liveness import runs_here

    try:
        files = psutil.Process(info.pid).open_files() if runs_here(info) else []
    except psutil.Error:
        return False
    folders = {Path(file.path).parent for file in files if file.path.endswith(".journal")}
    return bool(folders) and Path(store.folder.address(JOURNAL_DIR)).resolve() not in folders


def _still_s(store: Store, journal: Span) -> float | None:
    """How long ago a journal was last written, by the file system's account."""
    path = store.folder.address(f"{JOURNAL_DIR}/{journal.journal_name}")
    try:
        return None if is_url(path) else time.time() - os.stat(path).st_mtime
    except OSError:
        return None


def _grows(store: Store, journal: Span) -> bool:
    still_s = _still_s(store, journal)
    if still_s is None:
        return False
    if still_s > 0:
        time.sleep(max(0.0, _STILL_S - still_s))
    later_s = _still_s(store, journal)
    return later_s is not None and 0 <= later_s < _STILL_S - 0.01


def last_launch(store: Store) -> LaunchInfo | None:
    return max(store.launches.values(), key=lambda launch: launch.start_us, default=None)


def last_attempt(states: Sequence[RankState]) -> list[RankState]:
    return [state for state in states if state.info.attempt == states[-1].info.attempt]


def run_state(store: Store, states: Sequence[RankState]) -> State:
    last = last_attempt(states)
    order: tuple[State, ...] = ("running", "failed", "killed")
    for name in order:
        if any(state.state == name for state in last):
            return name
    codes = [state.exit_code for state in last]
    if not last and (launch := last_launch(store)):
        if launch.end_us is None:
            return "running"
        codes = [launch.exit_code]
    code = next((code for code in codes if code), 0)
    return "failed" if code > 0 else "killed" if code < 0 else "completed"


def missing_ranks(states: Sequence[RankState]) -> tuple[int, ...]:
    last = last_attempt(states)
    world_size = max((state.info.world_size or 0 for state in last), default=0)
    present = {state.info.rank for state in last}
    # No job is this large; the bound keeps a damaged figure from exhausting memory.
    return tuple(rank for rank in range(min(world_size, 2**20)) if rank not in present)
