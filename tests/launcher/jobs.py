"""Small jobs, and ways to look at them while they run."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

from tests.processes import environment

TRACEML = [sys.executable, "-m", "traceml"]

# `train(n)` takes n steps. It knows nothing of TraceML.
TRAINING = """
import os, sys, time
import torch

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(steps, **loader_options):
    for batch in torch.utils.data.DataLoader(torch.ones(steps, 4), **loader_options):
        model(batch).sum().backward()
        optimizer.step()
"""


def script(folder, *parts, name="train.py"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def wait_until(condition, deadline_s=180):
    end = time.monotonic() + deadline_s
    while not condition():
        assert time.monotonic() < end, "timed out"
        time.sleep(0.02)


@contextmanager
def started(*args, cwd, env=None, **options):
    """`traceml ARGS` in a process group of its own, which is killed on the way out."""
    with subprocess.Popen(
        [*TRACEML, *map(str, args)],
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def infos(run_dir, folder="ranks"):
    return [json.loads(path.read_text()) for path in sorted((run_dir / folder).glob("*.json"))]


def summary(run_dir):
    return json.loads((run_dir / "final_summary.json").read_text())
