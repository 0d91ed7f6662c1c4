"""One training job of the suite: `python job.py FOLDER [--peer]`, with its settings in FOLDER.

It imports nothing of TraceML. With `--peer` it is instrumented for traceml-ai.
"""

import contextlib
import fcntl
import gc
import json
import os
import random
import socket
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo  # Every optimizer imports it. Here, that happens before the gate.
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

FEATURES = 256
PAYLOAD = random.Random(0).randbytes(2048)


def compute(ms):
    """Compress data for this much CPU time, so that a fault has one size on any machine."""
    until = time.thread_time() + ms / 1000
    while time.thread_time() < until:
        zlib.compress(PAYLOAD)


def perform(chore, job, step):
    draw = random.Random(step)
    if (
        chore.ms
        and (step + 1) % chore.every == 0
        and chore.steps[0] <= step < chore.steps[1]
        and (chore.ranks is None or job.rank in chore.ranks)
        and (not chore.rotates or draw.randrange(job.ranks) == job.rank)
        and draw.random() < chore.chance
    ):
        ms = chore.ms * (step / job.steps if chore.grows else 1)
        time.sleep(ms / 1000) if chore.waits else compute(ms)


def due(every, step):
    return every and (step + 1) % every == 0


class Batches:
    def __init__(self, job):
        self.job = job
        self.inputs = torch.randn(2 * job.batch, min(FEATURES, job.width))
        self.labels = torch.randint(10, (2 * job.batch,))
        self.held_out = [(self.inputs[: job.batch], self.labels[: job.batch])]
        self.kept = []

    def __getitem__(self, index):
        job = self.job
        if index == job.hang_at and job.rank == job.ranks - 1:
            time.sleep(3600)
        perform(job.fetch, job, index)
        if job.worker_keep_kb:
            self.kept.append(torch.ones(job.worker_keep_kb * 256))
        size = job.batch * (1 + job.batch_jitter * random.Random(index).uniform(-1, 1))
        if job.batch_doubles_at is not None and index >= job.batch_doubles_at:
            size *= 2
        size = int(size) + (index // job.new_shape_every if job.new_shape_every else 0)
        return self.inputs[:size].clone(), self.labels[:size].clone()

    def start_worker(self, worker):
        compute(self.job.worker_start_ms)


class Order:
    def __init__(self, job):
        self.job = job

    def __len__(self):
        return (self.job.epoch_steps or self.job.steps) * self.job.accumulate

    def __iter__(self):
        compute(self.job.shuffle_ms)
        return iter(range(len(self)))


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.step, self.gauge = job, 0, []
        norm = nn.BatchNorm1d if job.batch_norm else nn.Identity
        self.stem = nn.Sequential(nn.Linear(min(FEATURES, job.width), job.width), nn.ReLU())
        self.stem.extend([nn.Linear(job.width, job.width) for _ in range(job.frozen_layers)])
        self.stem.requires_grad_(not job.frozen_layers)
        self.head = nn.Sequential(
            nn.Linear(job.width, job.width), norm(job.width), nn.ReLU(), nn.Linear(job.width, 10)
        )

    def forward(self, inputs):
        job, hidden = self.job, self.stem(inputs)
        if self.training and not job.compiled:
            if self.step == job.crash_at:
                raise ValueError("a batch has the wrong shape")
            if job.device_ms:
                time.sleep(job.device_ms / 1000)
            perform(job.forward, job, self.step)
            if job.backward.ms:
                hidden.register_hook(lambda _: perform(job.backward, job, self.step))
            # The same work with and without a fault, so it shows how fast the machine is now.
            began = time.thread_time()
            outputs = self.head(hidden)
            self.gauge.append(time.thread_time() - began)
            return outputs
        return self.head(hidden)


def validate(model, loader):
    model.eval()
    with torch.no_grad():
        for inputs, labels in loader:
            nn.functional.cross_entropy(model(inputs), labels)
    model.train()


def train(job, folder, step_scope):
    """Returns the time at which each step ended."""
    torch.manual_seed(0)
    # The model soon memorizes its batch, and denormal gradients would be an unplanted fault.
    torch.set_flush_denormal(True)
    # Freeing one large block settles glibc's thresholds, which would otherwise shift mid-run.
    torch.empty(2**22)
    torch.set_num_threads(job.threads)
    torch.autograd.set_detect_anomaly(job.anomaly_mode)
    if job.one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    data = Batches(job)
    loader = DataLoader(
        data,
        batch_size=None,
        sampler=Order(job),
        num_workers=job.workers,
        persistent_workers=job.persistent_workers,
        worker_init_fn=data.start_worker,
    )
    held_out = DataLoader(data.held_out * job.eval_batches, batch_size=None)
    model = module = Model(job)
    if job.ranks > 1:
        model = nn.parallel.DistributedDataParallel(module)
    if job.compiled:
        model = torch.compile(module, backend="aot_eager", dynamic=False)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters) if job.adam else torch.optim.SGD(parameters, 0.01, 0.9)
    averages = torch.ones(job.checkpoint_mb * 2**18)
    statistics = torch.zeros(job.all_reduce_mb * 2**18)
    kept, ends = [], []

    def finish_step(step):
        optimizer.step()
        optimizer.zero_grad()
        if job.all_reduce_mb:
            dist.all_reduce(statistics)
        perform(job.logging, job, step)
        if job.keep_kb and step < job.keep_until:
            kept.append(torch.ones(job.keep_kb * 256))
        if due(job.release_every, step):
            kept.clear()
        if due(job.collect_every, step):
            gc.collect()
        if due(job.eval_every, step):
            validate(module, held_out)
        if due(job.checkpoint_every, step):
            torch.save([module.state_dict(), optimizer.state_dict(), averages], folder / "last.pt")

    while len(ends) < job.steps:
        for index, (inputs, labels) in enumerate(loader):
            module.step = len(ends)
            with step_scope(model):
                nn.functional.cross_entropy(model(inputs), labels).backward()
                if due(job.accumulate, index):
                    finish_step(module.step)
                    ends.append(time.perf_counter())
    (folder / f"gauge-{job.rank}.json").write_text(json.dumps(module.gauge))
    return ends


def main(folder, peer=False):
    settings = (folder / "job.json").read_text()
    job = json.loads(settings, object_hook=lambda fields: SimpleNamespace(**fields))
    job.rank = int(os.environ.get("RANK", "0"))
    step_scope = contextlib.nullcontext
    if peer:
        import traceml_ai

        traceml_ai.init(mode="auto")
        step_scope = traceml_ai.trace_step
    (folder / f"ready-{job.rank}").touch()
    with (folder / "gate").open() as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)
    if job.ranks > 1:
        store = (folder / "store").as_uri()
        dist.init_process_group("gloo", store, rank=job.rank, world_size=job.ranks)
    if job.hosts > 1:
        socket.gethostname = lambda: f"node{job.rank * job.hosts // job.ranks}"
    ends = train(job, folder, step_scope)
    if job.rank == 0:
        (folder / "stopwatch.json").write_text(json.dumps(ends))
    if job.ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), peer="--peer" in sys.argv)
