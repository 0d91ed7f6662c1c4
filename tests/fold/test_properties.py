"""What holds of every log, however wrong."""

import itertools
import pickle
import random

import pytest

from tests.fold.logs import random_log, steps_of
from tests.processes import python
from traceml.recorder import fold as folding
from traceml.recorder import step_boundary
from traceml.recorder.events import ITEMS_PER_EVENT
from traceml.recorder.fold import Fold

SEEDS = range(150)


def test_phases_add_up_to_the_step_and_steps_tile_the_run():
    count = evaluated = 0
    for seed in SEEDS:
        steps = steps_of(random_log(seed, 1500))
        assert [step.step for step in steps] == list(range(len(steps))), seed
        for step, following in itertools.pairwise(steps):
            assert sum(step.phases_ns) == following.start_ns - step.start_ns, seed
            assert min(*step.phases_ns, step.batches, step.samples or 0) >= 0, seed
        count += len(steps)
        evaluated += sum(step.phases_ns[folding.EVAL] > 0 for step in steps)
    assert count > 10 * len(SEEDS) and evaluated > len(SEEDS)


def test_neither_the_slices_nor_a_look_at_the_position_change_a_row():
    for seed in SEEDS:
        log, dice = random_log(seed, 800), random.Random(seed)
        whole, fold, sliced = Fold(0).feed(log), Fold(0), []
        while log:
            size = dice.randint(1, 40) * ITEMS_PER_EVENT
            sliced += fold.feed(log[:size])
            position = fold.position(0)
            assert min(*position.phases_ns, position.batches) >= 0, seed
            del log[:size]
        assert sliced == whole, seed


def test_other_times_give_the_same_steps():
    """This is what lets a GPU's clock take the place of the host's."""

    def untimed(log):
        return [step._replace(start_ns=0, phases_ns=[]) for step in steps_of(log)]

    for seed in SEEDS[:40]:
        log = random_log(seed, 800)
        stopped = [0 if at % ITEMS_PER_EVENT == 2 else item for at, item in enumerate(log)]
        assert untimed(stopped) == untimed(log), seed


@pytest.mark.parametrize("ends_steps", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_no_log_makes_the_fold_grow_without_bound(monkeypatch, seed, ends_steps):
    monkeypatch.setattr(step_boundary, "MAX_REMEMBERED", 16)
    monkeypatch.setattr(folding, "MAX_OPEN_CALLS", 16)
    monkeypatch.setattr(folding, "MAX_OWN_PHASES", 4)
    log, fold, sizes = random_log(seed, 60_000, ends_steps=ends_steps), Fold(0), []
    for start in range(0, len(log), 3000):
        fold.feed(log[start : start + 3000])
        sizes.append(len(pickle.dumps(fold)))
    assert max(sizes) < 30_000


def test_the_fold_needs_no_torch():
    script = "import sys, traceml.recorder.reader; print('torch' in sys.modules)"
    assert python("-c", script).stdout.split() == ["False"]
