"""Real training whose parts take a known time, on a clock that moves only when told to."""

import json
import sys
import time
from pathlib import Path

import polars as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from traceml.format.schema import PHASES


class Clock:
    ns = time.perf_counter_ns()


def clock_readers():
    import traceml.recorder.api  # noqa: F401
    from traceml.recorder.hooks.forward import switch

    modules = [module for name, module in sys.modules.items() if name.startswith("traceml.rec")]
    return [switch, *(m for m in modules if hasattr(m, "clock"))]


def spend(ms):
    Clock.ns += round(ms * 1_000_000)


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, ms):
        context.ms = ms
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        spend(context.ms)
        return gradient, None


class Net(nn.Module):
    def __init__(self, forward_ms=10, backward_ms=20):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.forward_ms, self.backward_ms = forward_ms, backward_ms

    def forward(self, x):
        spend(self.forward_ms)
        return _SlowBackward.apply(self.linear(x), self.backward_ms)


class Descent(torch.optim.Optimizer):
    """Its update takes 5 ms."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})

    def step(self, closure=None):
        loss = closure() if closure else None
        spend(5)
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                if parameter.grad is not None:
                    parameter -= self.param_groups[0]["lr"] * parameter.grad
        return loss


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        spend(1)
        return torch.full((4,), index / self.rows)


def loader(batches, batch_size=2, **options):
    """Each sample takes 1 ms to load."""
    return DataLoader(Rows(batches * batch_size), batch_size, **options)


def update(model, optimizer, x):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()


STEP = {"input": 2, "forward": 10, "backward": 20, "optimizer": 5}
COMPUTE = {"forward": 10, "backward": 20, "optimizer": 5}
X = torch.ones(2, 4)


class Recorded:
    """A finished run, read with Polars alone."""

    def __init__(self, path):
        self.path = Path(path)

    def table(self, name):
        files = sorted(self.path.glob(f"{name}/*.parquet"))
        if not files:
            return []
        rows = pl.read_parquet(files)
        keys = [key for key in ("attempt", "rank", "step") if key in rows.columns]
        return rows.sort(keys, maintain_order=True).to_dicts()

    def column(self, name):
        return [row[name] for row in self.table("steps")]

    @property
    def times(self):
        """For each step, the milliseconds of the phases that took any."""
        rows = self.table("steps")
        for row in rows:
            assert sum(row[f"{phase}_us"] or 0 for phase in PHASES) == row["wall_us"]
        return [{p: row[f"{p}_us"] / 1000 for p in PHASES if row[f"{p}_us"]} for row in rows]

    @property
    def environment(self):
        return {row["key"]: row["value"] for row in self.table("environment")}

    @property
    def ranks(self):
        return [json.loads(file.read_text()) for file in sorted(self.path.glob("ranks/*.json"))]
