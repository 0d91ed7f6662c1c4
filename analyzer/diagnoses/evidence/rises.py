"""Reads the change points of a series of step times as jumps, episodes and a drift.

This goes by the shape of the series alone. The rule weighs each rise that it proposes.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist, median, quantiles
from typing import NamedTuple

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence.change_points import (
    MOST_POINTS,
    SHORTEST,
    Piece,
    onset,
    pieces,
)

# Moves are logarithms of after over before. A fit can fall short of what the rows then show.
_RISE = limits.NEARLY_ALL * math.log1p(limits.MIN_CHANGE)


@dataclass(frozen=True)
class Rise:
    cause: str
    during: range  # the rows that are slower than they were
    before: range  # rows that show the old level
    after: range  # and the new one

    @property
    def changing(self) -> range:
        """The rows in which it happens. Two searches may place one jump a few rows apart."""
        first, margin = self.during.start, max(2 * SHORTEST, self.during.stop // MOST_POINTS)
        return range(first - margin, first + margin) if self.cause == "step_change" else self.during


class _Move(NamedTuple):
    """The edge from one piece to the next, or the slope within `piece`."""

    rise: float
    before: Piece | None
    piece: Piece
    sudden: bool


@dataclass(frozen=True)
class _Grid:
    """Leads from the points back to the rows, of which `size` make one."""

    ms: pl.Series
    size: int
    period: int

    def rows(self, start: float, stop: float) -> range:
        return range(round(start * self.size), min(round(stop * self.size), len(self.ms)))

    def head(self, piece: Piece) -> range:
        return self.rows(piece.start, piece.start + _reach(piece))

    def tail(self, piece: Piece) -> range:
        return self.rows(piece.stop - _reach(piece), piece.stop)

    def old_level(self, move: _Move) -> range:
        """The rows that a move starts from. A slope may start from a level of its own."""
        if move.before and (
            move.sudden or abs(_growth(move.before.last, move.piece.first)) < _RISE
        ):
            return self.tail(move.before)
        return self.head(move.piece)

    def exact_row(self, before: range, after: range) -> int:
        """The first row at the level of `after`, which merging rows into points has blurred."""
        # Both begin at a multiple of the period, and each place in it has levels of its own.
        olds, news = (
            [median(self.ms[rows.start + at : rows.stop : self.size]) for at in range(self.period)]
            for rows in (before, after)
        )
        start = max(after.start - 2 * self.size, before.start + 1)
        stop = min(after.start + 2 * self.size, after.stop - 1)
        sums = [0.0]
        for row, value in enumerate(self.ms[start:stop], start):
            old, new = olds[row % self.period], news[row % self.period]
            within = sorted((old, value, new))[1]
            sums.append(sums[-1] + abs(within - old) - abs(within - new))
        return start + min(range(len(sums)), key=lambda i: (sums[i], abs(start + i - after.start)))


def _growth(before: float, after: float) -> float:
    # A steep line may begin below zero.
    return math.log(max(after, 1e-9) / max(before, 1e-9))


def _reach(piece: Piece) -> int:
    """How many points show the level at one end of a piece."""
    length = piece.stop - piece.start
    return max(length // 16, SHORTEST) if piece.rise else length


def rhythm(ms: pl.Series) -> int:
    """After how many rows short and long steps repeat, as under accumulation; 1 if they do not."""
    periods = range(1, max(min(limits.LONGEST_RHYTHM, len(ms) // (4 * SHORTEST)), 1) + 1)
    unrest = [ms.diff(n).abs().quantile(0.75) or 0.0 for n in periods]
    return next((n for n in periods if 2 * unrest[n - 1] < unrest[0]), 1)


def find_rises(ms: pl.Series) -> list[Rise]:
    """The episodes and jumps in `ms`, and then the drift that remains."""
    period = rhythm(ms)
    size = period * max(2, math.ceil(len(ms) / period / MOST_POINTS))
    points = _points(ms, period, size)
    if len(points) < 2 * SHORTEST:
        return []
    smooth, noise = _without_stalls(points), _relative_noise(points)
    moves = _moves(pieces(smooth, [noise * point for point in smooth]))
    grid = _Grid(ms, size, period)
    episodes, lasting = [], []
    while moves:
        move = moves.pop(0)
        if move.rise >= _RISE and (count := _recovery(move.rise, moves)):
            episodes.append(_episode(grid, move, moves[count - 1]))
            del moves[:count]
        else:
            lasting.append(move)
    # An edge that is small beside the slopes is a wiggle in a drift.
    least = max(_RISE, limits.MINOR_PART * sum(move.rise for move in lasting if not move.sudden))
    rest = [move for move in lasting if not move.sudden or abs(move.rise) < least]
    jumps = [_jump(grid, move) for move in lasting if move.sudden and move.rise >= least]
    return episodes + jumps + _drift(grid, rest)


def _jump(grid: _Grid, move: _Move) -> Rise:
    before, after = grid.old_level(move), grid.head(move.piece)
    first = grid.exact_row(before, after)
    before = range(before.start, min(first, before.stop))
    return Rise("step_change", range(first, len(grid.ms)), before, range(first, after.stop))


def _episode(grid: _Grid, rise: _Move, fall: _Move) -> Rise:
    before = grid.old_level(rise)
    slow = grid.rows(rise.piece.start, fall.piece.start if fall.sudden else fall.piece.stop)
    first = grid.exact_row(before, slow) if rise.sudden else slow.start
    stop = grid.exact_row(slow, grid.head(fall.piece)) if fall.sudden else slow.stop
    during = range(first, stop) if first < stop else slow
    return Rise("episode", during, before, during)


def _drift(grid: _Grid, moves: list[_Move]) -> list[Rise]:
    """The rise from the lowest level to the last that these moves add up to, if it is large."""
    heights = list(accumulate((move.rise for move in moves), initial=0.0))
    lowest = heights.index(min(heights))
    total = heights[-1] - heights[lowest]
    rising = [move for move in moves[lowest:] if move.rise >= limits.MIN_CHANGE * total]
    if total < _RISE or not rising:
        return []
    first = rising[0]
    if first.sudden and len(rising) > 1 and rising[1].piece == first.piece:
        first = rising[1]  # the cut fell a little after the bend
    start = (
        onset(first.before, first.piece) if first.before and not first.sudden else first.piece.start
    )
    during = grid.rows(start, len(grid.ms))
    return [Rise("gradual", during, grid.old_level(first), grid.tail(rising[-1].piece))]


def _points(ms: pl.Series, period: int, size: int) -> list[float]:
    """One for every `size` rows. The lower median passes over a stall, even among two."""
    index = pl.int_range(pl.len())
    rounds = ms.to_frame("ms").group_by(round=index // period, maintain_order=True).mean()
    low = pl.col("ms").quantile(0.5, "lower")
    bins = rounds.group_by(bin=index // (size // period), maintain_order=True).agg(low)
    # A point of next to no time would outweigh all others beyond the precision of their sums.
    least = max(bins.select(pl.median("ms")).item() / 1e3, 1e-6)
    return bins["ms"].clip(lower_bound=least).to_list()


def _without_stalls(points: list[float]) -> list[float]:
    """A running median, which removes what is shorter than a piece and keeps edges sharp."""
    reaches = (min(SHORTEST - 1, at, len(points) - 1 - at) for at in range(len(points)))
    smooth = [median(points[at - reach : at + reach + 1]) for at, reach in enumerate(reaches)]
    return [smooth[1], *smooth[1:-1], smooth[-2]]


def _relative_noise(points: list[float]) -> float:
    """The scatter of the points, from differences between near ones, which few changes affect."""
    lag = 1 + len(points) * SHORTEST // MOST_POINTS
    moves = [_growth(before, after) for before, after in zip(points, points[lag:], strict=False)]
    usual = median(moves)
    spread = quantiles([abs(move - usual) for move in moves], method="inclusive")[2]
    # Without noise, every wiggle would be a piece of its own.
    return max(spread / NormalDist().inv_cdf(0.875) / math.sqrt(2), _RISE / 8)


def _moves(found: list[Piece]) -> list[_Move]:
    kept = found[:1]
    for piece, after in zip(found[1:], [*found[2:], None], strict=False):
        short = piece.stop - piece.start < limits.SPELL_SHARE * found[-1].stop
        # A fast spell is quicker than all before it. Its end is a return, and no rise.
        least = min(min(earlier.first, earlier.last) for earlier in kept)
        if not (short and after and max(piece.first, piece.last) < min(least, after.first)):
            kept.append(piece)
    moves = []
    for before, piece in zip([None, *kept], kept, strict=False):
        if before:
            moves.append(_Move(_growth(before.last, piece.first), before, piece, sudden=True))
        if piece.rise:
            moves.append(_Move(_growth(piece.first, piece.last), before, piece, sudden=False))
    return moves


def _recovery(rise: float, later: list[_Move]) -> int:
    """How many moves it takes until little of a rise is left; 0 if that never happens."""
    little = max(limits.MINOR_PART * rise, min(_RISE, rise / 2))
    heights = accumulate((move.rise for move in later), initial=rise)
    return next((n for n, height in enumerate(heights) if height < little), 0)
