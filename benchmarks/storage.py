"""What the recorder costs in disk, memory and start-up, and what it loses.

    python -m benchmarks.storage [--seconds 30] [--repeats 5]

Every job is a tiny MLP with a DataLoader in a fresh process, in auto mode.

- Start-up is the time from the end of the job's own set-up (torch imported, model and optimizer
  built) to the end of its third step, importing TraceML included, less the same without TraceML.
  It is the median over interleaved pairs.
- The long job lasts long enough to seal a journal. It takes 2,000 steps a second; if the MLP is
  slower than that, empty `trace_step` blocks make up the number. Memory is its peak resident size,
  less that of a job without TraceML. Disk is every file of the run.
- Bytes per step are measured again on a job of real steps only, whose timings compress less well.
- The thread's CPU time is the process's, less the training thread's, and includes the last seal.
- For the loss, a job is killed with SIGKILL at a random moment, and the end of its last readable
  step is compared with the time of the kill.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import traceml

RATE = 2000

JOB = """
import json, os, resource, sys, time
import torch

torch.set_num_threads(1)
run_dir, seconds, rate = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(4096, 4, 8), batch_size=None)

began, steps, start_up_s = time.perf_counter(), 0, None
others_s = time.process_time() - time.thread_time()
if run_dir:
    import traceml
    traceml.init(run_dir=run_dir)

def train(batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()

def batches():
    while True:
        yield from loader

for batch in batches():
    if run_dir and rate:
        with traceml.trace_step():
            train(batch)
    else:
        train(batch)
    steps += 1
    if start_up_s is None and steps >= 3:
        start_up_s, began = time.perf_counter() - began, time.perf_counter()
        print(flush=True)
    if start_up_s is not None:
        elapsed_s = time.perf_counter() - began
        while run_dir and steps < elapsed_s * rate:
            with traceml.trace_step():
                steps += 1
        if elapsed_s >= seconds:
            break
if run_dir:
    traceml.finish()
print(json.dumps({
    "steps": steps,
    "start_up_s": start_up_s,
    "thread_s": time.process_time() - time.thread_time() - others_s,
    "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
}))
"""


def command(run_dir: Path | None, seconds: float, rate: int = 0) -> list[str]:
    return [sys.executable, "-c", JOB, str(run_dir or ""), str(seconds), str(rate)]


def job(run_dir: Path | None, seconds: float, rate: int = 0) -> dict[str, float]:
    return json.loads(subprocess.check_output(command(run_dir, seconds, rate)))


def seconds_lost_to_a_kill(run_dir: Path, after_s: float) -> float:
    with subprocess.Popen(command(run_dir, 600), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(after_s)
        process.kill()
        killed_at = time.time()
    query = "select max(start_ms + wall_ms) from steps where status = 'ok'"
    return killed_at - traceml.load(run_dir).sql(query).item() / 1000


def size(run_dir: Path) -> int:
    return sum(path.stat().st_size for path in run_dir.rglob("*") if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=30, help="length of the long job")
    parser.add_argument("--repeats", type=int, default=5, help="start-ups and kills to measure")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"

    with tempfile.TemporaryDirectory() as name:
        folder, dice, repeats = Path(name), random.Random(0), range(options.repeats)
        pairs = [(job(None, 0), job(folder / f"start-{n}", 0)) for n in repeats]
        long = job(folder / "long", options.seconds, RATE)
        real = job(folder / "real", options.seconds / 6)
        kept = traceml.load(folder / "long").sql("select count(*) from steps").item()
        lost_s = [seconds_lost_to_a_kill(folder / f"kill-{n}", 1 + dice.random()) for n in repeats]
        long_bytes, real_bytes = size(folder / "long"), size(folder / "real")

    start_up_s = statistics.median(on["start_up_s"] - off["start_up_s"] for off, on in pairs)
    rows = [
        (
            f"steps dropped at {long['steps'] / options.seconds:.0f} a second",
            long["steps"] - kept,
            0,
        ),
        (f"bytes a step, {long['steps']} steps", long_bytes / long["steps"], 40),
        (f"bytes a step, {real['steps']} real steps", real_bytes / real["steps"], 40),
        ("added start-up, s", start_up_s, 0.5),
        ("added peak memory, MB", long["peak_mb"] - pairs[0][0]["peak_mb"], 80),
        ("lost to kill -9, worst, s", max(lost_s), 1),
        ("background thread, CPU us a step", long["thread_s"] / long["steps"] * 1e6, None),
    ]
    print(f"{'':40}{'measured':>10}{'target':>8}")
    for label, value, target in rows:
        verdict = "" if target is None else f"{target:8g}  {'ok' if value <= target else 'MISSED'}"
        print(f"{label:40}{value:10.2f}{verdict}")


if __name__ == "__main__":
    main()
