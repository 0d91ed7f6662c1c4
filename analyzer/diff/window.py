"""Picks the steps to compare, and measures each run over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from traceml.analyzer.result import Block, Summary

Window = tuple[int, int]  # from the first step up to, but not including, the second
Times = dict[str, float]  # mean milliseconds of "wall" and of each measured phase

# Five for each batch of the noise estimate.
_SLICES = 50


@dataclass(frozen=True)
class Measured:
    summary: Summary
    steps: int
    times: Times
    slices: tuple[Times, ...]  # equal stretches, in order; none if only the means are known

    @property
    def wall_ms(self) -> float:
        return self.times["wall"]


def extent(summary: Summary) -> Window:
    """A run's steady steps, numbered on from the first, across gaps and attempts."""
    blocks = summary.step_time.blocks
    if not blocks:
        return 0, summary.step_time.steps
    return blocks[0].first_step, blocks[0].first_step + sum(block.steps for block in blocks)


def shared_window(summaries: Sequence[Summary], least: int) -> Window | None:
    """The steps that all the runs have, unless those are fewer than half of the shortest run.

    Step time follows schedules, so a run that stopped early is only like the start of a long one.
    """
    if not all(summary.step_time.blocks for summary in summaries):
        return None
    extents = [extent(summary) for summary in summaries]
    start, end = max(first for first, _ in extents), min(last for _, last in extents)
    shortest = min(last - first for first, last in extents)
    return (start, end) if end - start >= max(least, shortest / 2) else None


def measure(summaries: Sequence[Summary], window: Window | None) -> list[Measured]:
    """Each run over `window`, or over all of its steps, in equally many slices."""
    windows = [window or extent(summary) for summary in summaries]
    count = min(_SLICES, *(end - start for start, end in windows))
    return [_measure(*pair, count) for pair in zip(summaries, windows, strict=True)]


def _measure(summary: Summary, window: Window, count: int) -> Measured:
    start, end = window
    time = summary.step_time
    if not time.blocks:
        phases = {name: phase.mean_ms for name, phase in time.phases.items()}
        return Measured(summary, time.steps, {"wall": time.mean_ms or 0.0, **phases}, ())
    edges = [start + (end - start) * index // count for index in range(count + 1)]
    slices = tuple(_means(summary, piece) for piece in pairwise(edges))
    return Measured(summary, end - start, _means(summary, window), slices)


def _means(summary: Summary, window: Window) -> Times:
    times = dict.fromkeys(["wall", *summary.step_time.phases], 0.0)
    for block, steps in _overlaps(summary.step_time.blocks, window):
        weight = steps / (window[1] - window[0])
        times["wall"] += weight * block.wall_ms
        for name in summary.step_time.phases:
            times[name] += weight * block.phases_ms.get(name, 0.0)
    return times


def _overlaps(blocks: Sequence[Block], window: Window) -> Iterator[tuple[Block, int]]:
    start = blocks[0].first_step
    for block in blocks:
        if (steps := min(start + block.steps, window[1]) - max(start, window[0])) > 0:
            yield block, steps
        start += block.steps
