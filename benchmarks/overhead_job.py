"""The training job that benchmarks.overhead measures. It runs in the peer's environment too.

Run as: overhead_job.py bare|traceml|peer PIPES VARIANT.
Each line read from PIPES.in names a model and a number of steps, and is answered on PIPES.out
with what those steps cost.
"""

import contextlib
import importlib
import json
import sys
import time
from types import SimpleNamespace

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


class Rows(TensorDataset):
    def __getitem__(self, index):
        return dict(zip("xy", super().__getitem__(index), strict=True))


class OnGpu(nn.Parameter):
    is_cuda = True

    def get_device(self):
        return 0


def simulate_device():
    """A driver whose calls do nothing, so that only the tools' own work around them is measured."""

    class Event:
        def __init__(self, **options): ...
        def record(self, stream=None): ...
        def query(self):
            return True

        def elapsed_time(self, end):
            return 0.05

    stream = SimpleNamespace(stream_id=0, query=lambda: False)
    held = {"all": {"current": 2**20, "peak": 2**20}}
    memory = {"allocated_bytes": held, "reserved_bytes": held, "num_alloc_retries": 0}
    answers = {
        "is_available": True,
        "is_current_stream_capturing": False,
        "current_stream": stream,
        "current_device": 0,
        "device_count": 1,
        "get_device_properties": SimpleNamespace(total_memory=2**30),
        "memory_stats_as_nested_dict": memory,
        "reset_peak_memory_stats": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    for name in ("memory_allocated", "memory_reserved"):
        setattr(torch.cuda, name, lambda *args: 2**20)
        setattr(torch.cuda, f"max_{name}", lambda *args: 2**20)
    torch.cuda.Event, torch.cuda._initialized = Event, True


def steps(name, block, variant):
    """Trains one step for each item that is taken."""
    build, shape = MODELS[name]
    torch.manual_seed(0)
    model, criterion = build(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    if variant == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif variant == "device":  # the tools ask the model's first parameter where it is
        model.witness = OnGpu(torch.zeros(1))
    rows = 500 * BATCH
    tensors = torch.randn(rows, *shape), torch.randint(4, (rows,))
    data = DataLoader((Rows if variant == "dict" else TensorDataset)(*tensors), BATCH)
    while True:
        for batch in data:
            x, y = batch.values() if variant == "dict" else batch
            with block(model):
                optimizer.zero_grad()
                criterion(model(x), y).backward()
                optimizer.step()
            yield


def main(kind, pipes, variant):
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch
    if variant == "ddp":
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    elif variant == "device":
        simulate_device()
    began = time.perf_counter()
    block = contextlib.nullcontext
    if kind != "bare":
        traceml = importlib.import_module("traceml_ai" if kind == "peer" else "traceml")
        traceml.init(mode="auto")
        if variant != "unmarked" or kind == "peer":  # which sees no step without it
            block = traceml.trace_step
    jobs = {name: steps(name, block, variant) for name in MODELS}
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
