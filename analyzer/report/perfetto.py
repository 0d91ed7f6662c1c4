"""A timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from traceml.analyzer.escaping import printable
from traceml.analyzer.report.charts.timeline import COUNTERS, Timeline
from traceml.format.schema import PHASES

Event = dict[str, Any]

_EVENTS_A_PIECE = 10_000


def perfetto_json(timeline: Timeline) -> Iterator[bytes]:
    """The file in pieces, an event to a line."""
    events, separator = map(msgspec.json.encode, _events(timeline)), b'{"traceEvents":[\n'
    while piece := b",\n".join(islice(events, _EVENTS_A_PIECE)):
        yield separator + piece
        separator = b",\n"
    about = msgspec.json.encode({"source": "TraceML", "note": " ".join(timeline.notes)})
    yield b'\n],"displayTimeUnit":"ms","otherData":%s}\n' % about


def _events(timeline: Timeline) -> Iterator[Event]:
    hosts = timeline.steps.select("rank", "host").unique("rank", keep="last").sort("rank")
    for rank, host in hosts.iter_rows():
        name = f"rank {rank}" + (f" on {printable(host)}" if host else "")
        labels = {
            "process_name": {"name": name},
            "process_sort_index": {"sort_index": rank},
            "thread_name": {"name": "steps (order inside a step is schematic)"},
        }
        for kind, args in labels.items():
            yield {"ph": "M", "name": kind, **_track(rank), "args": args}
    for row in timeline.steps.iter_rows(named=True):
        yield from _step(row)


def _track(rank: int) -> Event:
    return {"pid": rank + 1, "tid": rank + 1}  # Perfetto keeps 0 for the kernel's idle task


def _step(row: dict[str, Any]) -> Iterator[Event]:
    track, at = _track(row["rank"]), row["at_us"]
    end = at + row["wall_us"]

    def span(kind: str, name: str, start: int, us: int) -> Event:
        # Rounding must not let a slice stick out of its step, which Perfetto would reject.
        start, stop = min(start, end), min(start + us, end)
        return {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": stop - start, **track}

    about = {key: row[key] for key in ("attempt", "rank", "step", "status", "warmup", "clock")}
    yield span("step", f"step {row['step']}", at, row["wall_us"]) | {"args": about}
    for name in COUNTERS:
        if row[name] is not None:
            yield {"ph": "C", "name": "memory", "ts": at, **track, "args": {name: row[name]}}
    for phase in PHASES:
        if us := row[f"{phase}_us"]:
            yield span("phase", phase, at, us)
            inner = at
            for own in (phase == "other" and row["user_phases"]) or ():
                yield span("user", printable(own["phase"]), inner, min(own["us"], at + us - inner))
                inner = min(inner + own["us"], at + us)
            at += us
