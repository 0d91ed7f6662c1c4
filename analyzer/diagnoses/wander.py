"""Tells a job that got slower from a CPU that did.

A shared CPU's speed can halve from one second to the next, and differ as much between cores. That
slows every phase that runs on it, so the model's phases are witnesses for each other: a phase that
grows while they do not has a cause of its own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.diagnoses.evidence import COMPUTE, Evidence

_BLOCKS = 16
_SHORTEST_BLOCK = 4
# A longer sequence or a deeper model slows both of these, and leaves the optimizer alone.
_PASSES = ("forward", "backward")
_SUSPECTS = (*((phase,) for phase in (*COMPUTE, "input", "gc", "other")), _PASSES)

Step = Mapping[str, float]


@dataclass(frozen=True)
class Suspect:
    """Phases that may have grown by themselves. Growth is the logarithm of after over before."""

    phases: tuple[str, ...]
    witnesses: tuple[str, ...]
    chance: float  # growth beyond the witnesses' that shows nothing
    follows: bool  # whether it slows down when they do, as work does and a sleep does not

    def margin(self, before: Step, after: Step) -> float:
        """Above 0 if the phases grew by more than the machine and chance explain."""
        machine = _level(after, self.witnesses) - _level(before, self.witnesses)
        grown = _level(after, self.phases) - _level(before, self.phases)
        return grown - limits.WANDER_UNEVEN * max(machine, 0.0) - self.chance

    def steadied(self) -> pl.Expr:
        """The phases' time in each row, had the machine kept to its mean speed."""
        own = pl.sum_horizontal(self.phases)
        if not self.follows:
            return own
        gauge = pl.sum_horizontal(self.witnesses).clip(lower_bound=1e-6)
        gauge = gauge.rolling_median(limits.STALL_WIDTH, center=True, min_samples=1)
        usual = (own / gauge).quantile(0.25)
        return (own - usual * (gauge - gauge.mean())).clip(lower_bound=0)


def at_work_of(before: Step, after: Step) -> dict[str, float]:
    """What the earlier step would take with the later one's `work`, if that is known to be more."""
    more = max(after["work"] / before["work"], 1.0) if before["work"] else 1.0
    # The optimizer's time follows the weights and not the batch, so it is still a witness.
    return {name: ms if name == "optimizer" else ms * more for name, ms in before.items()}


def beyond_wander(run: Evidence, before: Step, after: Step, tolerance: float) -> bool:
    """Whether a step grew by more than a slower machine explains. All may grow by `tolerance`."""
    total = sum(before.values())
    if not run.wanders or not total:
        return True
    if sum(after.values()) >= (1 + max(tolerance * run.awake, limits.WANDER_ASLEEP)) * total:
        return True
    blocks = _blocks(run.data.series.select(pl.col(f"{p}_ms").alias(p) for p in before))
    return any(
        suspect.margin(before, after) > 0
        and _rise(suspect, before, after) >= limits.MIN_CHANGE * total
        for suspect in _suspects(run, blocks)
    )


def in_doubt(run: Evidence, before: Step, after: Step) -> bool:
    """Whether both passes grew alike, and no more than a neighbour on the same core makes them."""
    if not run.wanders or not all(before.get(phase) for phase in _PASSES):
        return False
    less, more = sorted(_level(after, [phase]) - _level(before, [phase]) for phase in _PASSES)
    alike = more <= limits.WANDER_UNEVEN * less + math.log1p(limits.WANDER_ONE_PHASE)
    total = sum(before.values())
    rise = sum(after.values()) - total
    mostly = 2 * sum(after[phase] - before[phase] for phase in _PASSES) > rise
    return alike and mostly and rise < limits.WANDER_DOUBT * run.awake * total


def lone_movers(run: Evidence, rows: pl.DataFrame) -> list[Suspect]:
    """The phases that slow the step (`ms`) by themselves at some time in the run."""
    if not run.wanders:
        return []
    blocks = _blocks(rows.drop("attempt", "step"))
    moves: dict[Suspect, float] = {}
    for suspect in _suspects(run, blocks):
        for earlier, after in combinations(blocks, 2):
            before = at_work_of(earlier, after)
            rise = _rise(suspect, before, after)
            felt = rise >= limits.MIN_CHANGE * before["ms"]
            if felt and (margin := suspect.margin(before, after)) > 0:
                moves[suspect] = max(moves.get(suspect, 0.0), rise * -math.expm1(-margin))
    # The rest of the model has to remain as a witness.
    model = sorted((s for s in moves if s.phases[0] in COMPUTE), key=moves.__getitem__)
    least_ms = limits.LESSER_MOVE * max(moves.values(), default=0.0)
    return [s for s, ms in moves.items() if ms >= least_ms and s not in model[:-1]]


def _blocks(rows: pl.DataFrame) -> list[dict[str, float]]:
    count = max(min(_BLOCKS, len(rows) // _SHORTEST_BLOCK), 2)
    block = pl.int_range(pl.len()) * count // pl.len()
    medians = rows.fill_null(0.0).group_by(block=block, maintain_order=True).median()
    return medians.drop("block").to_dicts()


def _suspects(run: Evidence, blocks: Sequence[Step]) -> list[Suspect]:
    suspects = []
    for phases in _SUSPECTS:
        witnesses = tuple(p for p in COMPUTE if p not in phases and blocks[0].get(p))
        if not witnesses or not all(phase in blocks[0] for phase in phases):
            continue
        alone = _unrest([_level(block, phases) for block in blocks])
        beside = _unrest([_level(block, phases) - _level(block, witnesses) for block in blocks])
        least = limits.WANDER_ONE_PHASE
        if phases == _PASSES:
            faults = page_faults_ms(run) / math.exp(_level(blocks[0], phases))
            least = max(limits.WANDER_TWO_PHASES, min(faults, limits.WANDER_HEAP))
        elif phases == ("input",) and run.setting("loader.num_workers"):
            least = max(least, limits.WANDER_OVER_TIME * run.awake)  # they wander on other cores
        restless = min(limits.WANDER_UNREST * min(alone, beside), math.log1p(limits.WANDER_HEAP))
        chance = max(math.log1p(least), restless)
        suspects.append(Suspect(phases, witnesses, chance, follows=beside < alone))
    return suspects


def page_faults_ms(run: Evidence) -> float:
    """What a step may lose where the heap keeps giving memory back and touching it again."""
    falls = -run.data.cells.select(pl.col("rss_bytes").diff().over("attempt", "rank")).to_series()
    mib = [fall / 2**20 for fall in falls.filter(falls >= 2**20)]
    return fmean(mib) * limits.FAULT_MS_PER_MIB if len(mib) >= limits.HEAP_FALLS else 0.0


def _level(step: Step, phases: Sequence[str]) -> float:
    return math.log(max(sum(step[phase] for phase in phases), 1e-6))


def _rise(suspect: Suspect, before: Step, after: Step) -> float:
    return sum(after[phase] - before[phase] for phase in suspect.phases)


def _unrest(levels: Sequence[float]) -> float:
    """How far a level often moves from block to block. A change has too few edges to count."""
    moves = sorted(abs(after - before) for before, after in pairwise(levels))
    return moves[2 * (len(moves) - 1) // 3]
