"""The child process of `final_summary()`: waits for the other ranks, and prints the result."""

import json
import socket
import sys
import time

from traceml.analyzer.analyze import analyze
from traceml.analyzer.report.formats import render
from traceml.analyzer.result import to_dict
from traceml.analyzer.storage.store import Store, open_store
from traceml.errors import TraceMLError

# A live rank writes at least once a second. One that takes longer than this is dead or far behind.
_WAIT_S = 4.0
_POLL_S = 0.1


def main(run_dir: str, caller_pid: str) -> None:
    try:
        deadline = time.monotonic() + _WAIT_S
        while _others_lag(run_dir, int(caller_pid)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        analysis = analyze(run_dir)
    except TraceMLError as error:
        sys.exit(str(error))
    print(json.dumps({"summary": to_dict(analysis.summary), "text": render(analysis, "text")}))


def _others_lag(run_dir: str, caller_pid: int) -> bool:
    """Whether some rank has neither ended nor written as many steps as the caller."""
    try:
        store = open_store(run_dir, live=True)
    except FileNotFoundError:
        return True  # a rank was merging its files
    own = [
        info for info in store.ranks if (info.host, info.pid) == (socket.gethostname(), caller_pid)
    ]
    if not own:
        return False
    caller = max(own, key=lambda info: info.attempt)
    peers = {info.rank: info for info in store.ranks if info.attempt == caller.attempt}
    written = _steps_written(store, caller.attempt)
    wanted = caller.step_rows or written.get(caller.rank, 0)
    return len(peers) < (caller.world_size or 1) or any(
        info.state == "running" and written.get(rank, 0) < wanted
        for rank, info in peers.items()
        if info is not caller
    )


def _steps_written(store: Store, attempt: int) -> dict[int, int]:
    """By rank. Steps count from 0, so the open step's number is the count of finished ones."""
    written: dict[int, int] = {}
    for span, journal in store.journals.items():
        if span.attempt == attempt and journal.heartbeat:
            written[span.rank] = max(written.get(span.rank, 0), journal.heartbeat.step or 0)
    return written
