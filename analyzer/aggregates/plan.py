"""Counts a run's steady steps, and decides from that how coarse its aggregates have to be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import duckdb

from traceml.analyzer.aggregates.scan import Rows

# With a bin for each of up to 4,000 attempts to spare, a row's number in the series fits 16 bits.
SERIES_ROWS = 60_000
CELL_ROWS = 2**19
_DETAIL_CELLS = 2**21


class Count(NamedTuple):
    """The steady steps of one rank, or of its share of a range of steps."""

    attempt: int
    rank: int
    steps: int
    first: int
    last: int


class Attempt(NamedTuple):
    attempt: int
    longest_rank: int
    steps: int  # steady steps of that rank
    first: int
    last: int
    rows: int


@dataclass(frozen=True)
class Plan:
    attempts: tuple[Attempt, ...]
    width: int  # steps per row of the series; a power of two, since shifts beat divisions
    detail_from: tuple[int, int] | None  # (attempt, step), where the series is not detail enough
    sampled: float  # the fraction of steps that the cells hold

    @property
    def last_step(self) -> int:
        return max((attempt.last for attempt in self.attempts), default=-1)


def count(connection: duckdb.DuckDBPyConnection, rows: Rows) -> list[Count]:
    found = connection.execute(f"""
        select attempt, rank, count(*), min(step), max(step) from ({rows.steps})
        where {rows.steady} group by attempt, rank having attempt + rank + min(step) is not null
    """)
    return [Count(*row) for row in found.fetchall()]


def make_plan(counts: Sequence[Count]) -> Plan:
    by_attempt: dict[int, list[Count]] = {}
    for part in sorted(counts):
        by_attempt.setdefault(part.attempt, []).append(part)
    attempts = tuple(map(_attempt, by_attempt.values()))
    width, detail_from = 1, None
    if sum(a.steps for a in attempts) > SERIES_ROWS:
        span = sum(a.last - a.first + 1 for a in attempts)
        width = 1 << (math.ceil(span / SERIES_ROWS) - 1).bit_length()
        a = max(attempts, key=lambda a: (a.steps, a.attempt))
        fraction = min(1, SERIES_ROWS / a.steps, _DETAIL_CELLS / a.rows)
        detail_from = (a.attempt, a.last + 1 - math.ceil(fraction * (a.last - a.first + 1)))
    sampled = min(1, CELL_ROWS / max(1, sum(a.rows for a in attempts)))
    return Plan(attempts, width, detail_from, sampled)


def _attempt(counts: Sequence[Count]) -> Attempt:
    steps: dict[int, int] = {}
    for part in counts:
        steps[part.rank] = steps.get(part.rank, 0) + part.steps
    longest = max(steps, key=steps.__getitem__)
    first, last = min(part.first for part in counts), max(part.last for part in counts)
    return Attempt(counts[0].attempt, longest, steps[longest], first, last, sum(steps.values()))
