"""The training job that benchmarks.overhead measures. It runs in the peer's environment too.

Run as: overhead_job.py bare|traceml|peer PIPES. Each line read from PIPES.in names a model and a
number of steps, and is answered on PIPES.out with what those steps cost.
"""

import contextlib
import importlib
import json
import sys
import time

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH = 8


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.encoder(x).mean(1))


def mlp(depth):
    hidden = [module for _ in range(depth) for module in (nn.Linear(16, 16), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(16, 4))


def cnn():
    first = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    second = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


MODELS = {
    "mlp": (lambda: mlp(1), (16,)),
    "deep-mlp": (lambda: mlp(50), (16,)),
    "cnn": (cnn, (3, 12, 12)),
    "transformer": (Transformer, (8, 32)),
}


def steps(name, block):
    """Trains one step for each item that is taken."""
    build, shape = MODELS[name]
    torch.manual_seed(0)
    model, criterion = build(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    rows = 500 * BATCH
    data = DataLoader(TensorDataset(torch.randn(rows, *shape), torch.randint(4, (rows,))), BATCH)
    while True:
        for x, y in data:
            with block(model):
                optimizer.zero_grad()
                criterion(model(x), y).backward()
                optimizer.step()
            yield


def main(kind, pipes):
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch
    began = time.perf_counter()
    block = contextlib.nullcontext
    if kind != "bare":
        traceml = importlib.import_module("traceml_ai" if kind == "peer" else "traceml")
        traceml.init(mode="auto")
        block = traceml.trace_step
    jobs = {name: steps(name, block) for name in MODELS}
    next(jobs["mlp"])
    startup_s = time.perf_counter() - began
    with open(f"{pipes}.in") as orders, open(f"{pipes}.out", "w", buffering=1) as answers:
        for line in orders:
            name, count = line.split()
            job = jobs[name]
            wall, process, thread = time.perf_counter(), time.process_time(), time.thread_time()
            for _ in range(int(count)):
                next(job)
            thread_s = time.thread_time() - thread
            answer = {
                "thread_s": thread_s,
                "background_s": time.process_time() - process - thread_s,
                "wall_s": time.perf_counter() - wall,
                "startup_s": startup_s,
                "rss_bytes": psutil.Process().memory_info().rss,
            }
            print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
