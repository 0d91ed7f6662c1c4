"""The shortcut records what the hooks would have, and an ordinary step takes it."""

import contextlib
import itertools
import random
import sys

import pytest
import torch
from torch import nn

import traceml
from tests.recorder.jobs import Descent, Net, X, spend
from traceml.recorder.loop import Loop


def endless(batch_size):
    def collate(rows):
        spend(2)
        return [torch.stack(rows)]

    data = torch.utils.data.DataLoader(torch.ones(20, 4), batch_size, collate_fn=collate)
    return itertools.chain.from_iterable(itertools.repeat(data))


def wander(seed, marked):
    """Ordinary steps, with some of their parts left out and others put in."""
    chance = random.Random(seed)
    model, teacher, criterion = Net(), Net(3).eval(), nn.MSELoss()
    optimizer, rival = Descent(model), Descent(teacher)
    training, validation = endless(3), endless(2)
    usual = [
        lambda: next(training),
        lambda: criterion(model(X), X),
        lambda: model.linear.weight.sum().backward(),
        optimizer.step,
    ]
    others = [
        *usual,
        lambda: next(validation),
        lambda: teacher(X),
        torch.no_grad()(lambda: model(X)),
        lambda: (model.eval()(X), model.train()),
        lambda: optimizer.step(usual[1]),
        rival.step,
        lambda: traceml.log(loss=1),
    ]
    for _ in range(150):
        with traceml.trace_step() if marked else contextlib.nullcontext():
            for part in usual:
                while chance.random() < 0.25:
                    with traceml.phase(chance.choice(["other", "other", "eval", "own"])):
                        chance.choice(others)()
                    chance.choice(others)()
                spend(1)
                if chance.random() < 0.9:
                    part()


@pytest.mark.parametrize("marked", [False, True])
def test_any_loop_has_the_same_rows_without_the_shortcut(monkeypatch, record, marked):
    def rows(name):
        with record(name) as run:
            wander(0, marked)
        counts = [run.column(name) for name in ("batches", "samples", "epoch", "epoch_start")]
        return run.times, counts, run.table("metrics")

    with_it = rows("with")
    monkeypatch.setattr(Loop, "begin_usual", lambda *args: None)
    assert rows("without") == with_it
    assert any("eval" in times for times in with_it[0])


def test_an_ordinary_step_runs_far_fewer_functions_of_ours(record, monkeypatch):
    def functions(run):
        model, criterion, batches = Net(), nn.MSELoss(), endless(2)
        optimizer = Descent(model)
        called = set()

        def note(frame, event, argument):
            name = frame.f_globals.get("__name__", "")
            if event == "call" and name.startswith("traceml") and "pauses" not in name:
                called.add(frame.f_code.co_qualname)

        with record(run):
            for step in range(6):
                sys.setprofile(note if step == 5 else None)
                (x,) = next(batches)
                with traceml.trace_step(model):
                    criterion(model(x), x).backward()
                    optimizer.step()
            sys.setprofile(None)
        return called

    # A ratio, because hooks outlive a recording and so the count depends on what ran before.
    with_it = functions("with")
    monkeypatch.setattr(Loop, "begin_usual", lambda *args: None)
    without = functions("without")
    assert 0 < 1.5 * len(with_it) < len(without), (with_it, without)
