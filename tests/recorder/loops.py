"""Training loops put together from the habits of real scripts, one for each seed."""

import contextlib
import copy
import itertools
import random

import torch
from torch import nn

import traceml
from tests.recorder.jobs import Descent, Net, X, loader, spend
from traceml.format.schema import PHASES

HABITS = {
    "mode": [{}, {}, {}, {"mode": "selective", "phases": ["input", "eval"]}, {"mode": "manual"}],
    "source": ["loader", "loader", "list", "trace_input", "two loaders", "one ahead", "dicts"],
    "marked": [False, False, True],
    "accumulate": [1, 1, 2, 3],
    "teacher": [None, None, "frozen", "eval mode", "after the student"],
    "update": ["plain", "plain", "closure", "scaler", "two optimizers", "second sometimes"],
    "loss": ["sum", "module", "function"],
    "validation": [None, "loader", "loader", "long", "list", "cut short", "one batch", "marked"],
    "validates": ["each epoch", "each second batch", "first too"],
    "switches mode": [True, True, False],
    "extra": [None, "save", "own phase", "log", "error", "ema"],
}


def habits(seed):
    dice = random.Random(seed)
    return {name: dice.choice(choices) for name, choices in HABITS.items()}


def one_ahead(batches):
    """Reads as Accelerate does, to know which batch is the last."""
    iterator = iter(batches)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


def train(job):
    model, teacher, rival = Net(), Net(3).requires_grad_(False), Net(1, 2)
    optimizer, second = Descent(model), Descent(rival)
    scaler, criterion = torch.amp.GradScaler("cpu"), nn.MSELoss()
    labels, loaders = torch.tensor([0, 1]), (loader(5), loader(5), loader(3), loader(90))
    dicts = loader(5, collate_fn=lambda rows: {"x": torch.stack(rows)})
    sources = {
        "loader": lambda: loaders[0],
        "list": lambda: [X + n for n in range(5)],
        "trace_input": lambda: traceml.trace_input(spend(4) or X + n for n in range(5)),
        "two loaders": lambda: (x + y for x, y in zip(*loaders[:2], strict=False)),
        "one ahead": lambda: one_ahead(loaders[0]),
        "dicts": lambda: (batch["x"] for batch in dicts),
    }
    held_out = {
        "loader": lambda: loaders[2],
        "marked": lambda: loaders[2],
        "long": lambda: loaders[3],
        "list": lambda: [X + 8, X + 9],
        "cut short": lambda: itertools.islice(loaders[3], 3),
        "one batch": lambda: [next(iter(loaders[2]))],
    }
    judged = copy.deepcopy(model).eval() if job["extra"] == "ema" else model

    def loss_of(output):
        if job["loss"] == "function":
            return nn.functional.cross_entropy(output, labels)
        return criterion(output, X) if job["loss"] == "module" else output.sum()

    def validate():
        marked = job["validation"] == "marked"
        model.train(not job["switches mode"])
        with torch.no_grad(), traceml.phase("eval") if marked else contextlib.nullcontext():
            for x in held_out[job["validation"]]():
                loss_of(judged(x))
                spend(1)
        model.train()

    def compute(x, number):
        if job["teacher"] in ("frozen", "eval mode"):
            with torch.no_grad():
                teacher.train(job["teacher"] == "frozen")(x)
        output = model(x if job["extra"] != "error" or number != 3 else x[:, :3])
        if job["teacher"] == "after the student":
            with torch.no_grad():
                teacher.eval()(x)
        loss = loss_of(output)
        spend(1)
        (scaler.scale(loss) if job["update"] == "scaler" else loss).backward()

    def update(x, number):
        if job["update"] == "closure":
            optimizer.step(lambda: compute(x, number))
            return
        compute(x, number)
        if (number + 1) % job["accumulate"]:
            return
        if job["update"] == "scaler":
            scaler.step(optimizer), scaler.update()
        else:
            optimizer.step()
        if job["update"] == "two optimizers" or (
            job["update"] == "second sometimes" and number % 2
        ):
            rival(x).sum().backward()
            second.step()

    numbers = itertools.count()
    if job["validation"] and job["validates"] == "first too":
        validate()
    for _ in range(2):
        for x in sources[job["source"]]():
            number = next(numbers)
            marked = job["marked"] or job["mode"].get("mode") == "manual"
            block = traceml.trace_step(model) if marked else contextlib.nullcontext()
            with contextlib.suppress(RuntimeError), block:
                with traceml.phase("augment" if job["extra"] == "own phase" else "other"):
                    spend(2)
                update(x, number)
            if job["extra"] == "log":
                traceml.log(number=number)
            if job["extra"] == "save" and number % 3 == 0:
                with traceml.phase("checkpoint"):
                    spend(6)
            if job["validation"] and job["validates"] == "each second batch" and number % 2:
                validate()
            spend(3)
        if job["validation"] and job["validates"] != "each second batch":
            validate()


def rows(run):
    """A line for each step: its counts and status, then the milliseconds of each phase."""
    lines = []
    for row in run.table("steps"):
        counts = [row[name] for name in ("batches", "samples", "epoch", "epoch_start", "status")]
        times = [row[f"{phase}_us"] and row[f"{phase}_us"] // 1000 for phase in PHASES]
        lines.append(" ".join("-" if value is None else str(value) for value in counts + times))
    for table, *names in (("phases", "phase", "us"), ("metrics", "value"), ("events", "phase")):
        found = [[row[name] for name in ("step", *names)] for row in run.table(table)]
        lines += [f"{table} {found}"] if found else []
    return lines
