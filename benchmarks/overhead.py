"""What recording adds to a training step on a CPU, beside traceml-ai.

    python -m benchmarks.overhead --peer VENV [--rounds 5] [--seconds 1.5] [--rows mlp ddp]

VENV is an environment with traceml-ai and the same torch; without it, only this recorder is
measured. Both tools run the same script, `init(mode="auto")` and `trace_step(model)`, under their
own `traceml run`, with everything at its default. Four more rows vary the tiny MLP's job:

- unmarked: no `trace_step`. The peer keeps it, for it sees no step without.
- dict: batches are dicts.
- ddp: DistributedDataParallel over gloo, with one rank.
- device: a simulated CUDA device whose driver calls return at once.

Each round starts a fresh process for bare training and for each tool. A step's added cost is the
sum of two CPU times:

- The training thread's. The processes take turns of about 20 ms on one core, so that a change in
  the machine's speed hits them all alike. The figure is the median difference between a tool's
  turn and the bare turn beside it.
- That of the process's other threads, while it trains alone and at full speed, less that
  of bare training's. Other processes are not counted: the peer's aggregator, and the one that
  seals our journals.

Intervals are 95% t-intervals over the rounds. Start-up is `import traceml`, `init()` and the first
step. Disk is the whole run directory over all of the round's steps. For the loss, a job is killed
with SIGKILL at a random moment, and the end of its last readable step is compared with that.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

import traceml

JOB = Path(__file__).with_name("overhead_job.py")
MODELS = ("mlp", "deep-mlp", "cnn", "transformer")
VARIANTS = ("unmarked", "dict", "ddp", "device")
TURN_S = 0.02
WARMUP_STEPS = 50
# Student's t at 97.5% for 1 to 10 degrees of freedom. The last is cautious for any more.
T_975 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """A training process that takes steps when told to."""

    def __init__(self, tool, folder, peer, variant):
        self.run_dir, self.steps = folder / f"{tool}-run", 1
        pipes, self.log = folder / f"{tool}-pipe", folder / f"{tool}.log"
        os.mkfifo(f"{pipes}.in"), os.mkfifo(f"{pipes}.out")
        run = ["run", JOB, "--mode", "summary"]
        if tool == "bare":
            command = [sys.executable, JOB, "bare"]
        elif tool == "traceml":
            command = [sys.executable, "-m", "traceml", *run, "--run-dir", self.run_dir]
        else:
            command = [peer / "bin" / "traceml", *run, "--logs-dir", self.run_dir]
            command += ["--aggregator-port", free_port(), "--master-port", free_port()]
        command += [pipes, variant] if tool == "bare" else ["--args", tool, pipes, variant]
        settings = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.orders = None
        while self.orders is None:  # opening fails until the job is reading
            self.check()
            with contextlib.suppress(OSError):
                self.orders = os.open(f"{pipes}.in", os.O_WRONLY | os.O_NONBLOCK)
            time.sleep(0.05)
        self.answers = Path(f"{pipes}.out").open()  # noqa: SIM115
        launcher = psutil.Process(self.process.pid)
        for process in (launcher, *launcher.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):  # moves its main thread alone
                process.cpu_affinity([max(os.sched_getaffinity(0))])

    def check(self):
        if self.process.poll() is not None:
            logs = [self.log, *self.run_dir.rglob("*stderr.log")]
            sys.exit("The job ended early:\n" + "\n".join(log.read_text()[-3000:] for log in logs))

    def train(self, model, steps):
        os.write(self.orders, f"{model} {steps}\n".encode())
        self.steps += steps
        if not (line := self.answers.readline()):
            self.process.wait()
            self.check()
        return json.loads(line)

    def close(self):
        os.close(self.orders)
        self.answers.close()
        self.process.wait()


def measure_row(jobs, model, row, seconds, figures):
    for job in jobs.values():
        job.train(model, WARMUP_STEPS)
    step_s = jobs["bare"].train(model, WARMUP_STEPS)["thread_s"] / WARMUP_STEPS
    steps = max(1, round(TURN_S / step_s))
    turns = []
    for turn in range(max(3, round(seconds / TURN_S))):
        order = list(jobs)[:: 1 if turn % 2 else -1]
        turns.append({tool: jobs[tool].train(model, steps)["thread_s"] / steps for tool in order})
    figures["bare", row].append(statistics.median(turn["bare"] for turn in turns) * 1e6)
    alone = max(1, round(seconds / step_s))
    torchs_s = jobs["bare"].train(model, alone)["background_s"]
    for tool in list(jobs)[1:]:
        thread_us = statistics.median(turn[tool] - turn["bare"] for turn in turns) * 1e6
        answer = jobs[tool].train(model, alone)
        background_us = (answer["background_s"] - torchs_s) / alone * 1e6
        figures[tool, row].append(thread_us + background_us)
        figures[tool, row, "background"].append(background_us)
        figures[tool, row, "rate"].append(alone / answer["wall_s"])


def measure_variant(folder, variant, options, figures):
    wanted = [
        row for row in options.rows if row == variant or (variant == "plain" and row in MODELS)
    ]
    if not wanted:
        return
    tools = ["bare", "traceml", *(["peer"] if options.peer else [])]
    with contextlib.ExitStack() as stack:
        jobs = {
            tool: stack.enter_context(contextlib.closing(Job(tool, folder, options.peer, variant)))
            for tool in tools
        }
        for row in wanted:
            measure_row(jobs, row if row in MODELS else "mlp", row, options.seconds, figures)
        last = {tool: job.train("mlp", 1) for tool, job in jobs.items()}
    (rank,) = jobs["traceml"].run_dir.glob("ranks/*.json")
    written = json.loads(rank.read_text())["step_rows"]
    figures["traceml", "lost"].append(jobs["traceml"].steps - written)
    query = "select count(*) from steps where clock = 'device'"
    if variant == "device" and traceml.load(rank.parents[1]).sql(query).item() < written / 2:
        sys.exit("The device was not timed, so the figure would flatter.")
    if variant != "plain":
        return
    for tool in tools[1:]:
        size = sum(file.stat().st_size for file in jobs[tool].run_dir.rglob("*") if file.is_file())
        summaries = sum(f.stat().st_size for f in jobs[tool].run_dir.rglob("final_summary.*"))
        figures[tool, "disk"].append(size / jobs[tool].steps)
        figures[tool, "trace"].append((size - summaries) / jobs[tool].steps)
        figures[tool, "start-up"].append(last[tool]["startup_s"] - last["bare"]["startup_s"])
        figures[tool, "memory"].append((last[tool]["rss_bytes"] - last["bare"]["rss_bytes"]) / 1e6)


def seconds_lost_to_a_kill(folder):
    with contextlib.closing(Job("traceml", folder, None, "plain")) as job:
        os.write(job.orders, b"mlp 100000000\n")
        time.sleep(1 + random.random())
        (rank,) = job.run_dir.glob("ranks/*.json")
        psutil.Process(json.loads(rank.read_text())["pid"]).kill()
        killed_at = time.time()
    query = "select max(start_ms + wall_ms) from steps where status = 'ok'"
    return killed_at - traceml.load(job.run_dir).sql(query).item() / 1000


def interval(values, digits=0):
    if not values:
        return "-"
    text = f"{statistics.mean(values):.{digits}f}"
    if len(values) > 1:
        t = T_975[min(len(values) - 1, len(T_975)) - 1]
        text += f" ± {t * statistics.stdev(values) / len(values) ** 0.5:.{digits}f}"
    return text


def report(figures, models):
    print("| Model | Bare step, µs | TraceML adds, µs | of it in the background | ", end="")
    print("traceml-ai adds, µs | Ratio | Target |\n|---|---|---|---|---|---|---|")
    for model in models:
        ours, peers = figures["traceml", model], figures["peer", model]
        target = {"mlp": "0.10"}.get(model, "0.15" if model in MODELS else "as mlp")
        ratios = [own / peer for own, peer in zip(ours, peers, strict=False)]
        times = [figures["bare", model], ours, figures["traceml", model, "background"], peers]
        print(
            f"| {model} | {' | '.join(map(interval, times))} | {interval(ratios, 3)} | {target} |"
        )
    print("\n| | TraceML | traceml-ai | Target |\n|---|---|---|---|")
    for label, key, digits, target in (
        ("Bytes on disk for a step", "disk", 1, 40),
        ("The same without the final summary, which is written once", "trace", 1, 40),
        ("Added start-up, s", "start-up", 2, 0.5),
        ("Added memory, MB", "memory", 0, "the peer's"),
    ):
        cells = [interval(figures[tool, key], digits) for tool in ("traceml", "peer")]
        print(f"| {label} | {' | '.join(cells)} | {target} |")
    rate = max(max(figures["traceml", model, "rate"]) for model in models)
    lost = sum(figures["traceml", "lost"])
    print(f"| Steps lost, at up to {rate:.0f} a second | {lost} | - | 0 at 2,000 |")
    print(f"| Lost to kill -9, at worst, s | {max(figures['traceml', 'kill']):.2f} | - | 1 |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer", type=lambda path: Path(path).absolute(), metavar="VENV")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each model, tool and part")
    parser.add_argument("--rows", nargs="+", choices=MODELS + VARIANTS, default=MODELS + VARIANTS)
    options = parser.parse_args()
    figures = defaultdict(list)
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
        for variant in ("plain", *VARIANTS):
            with tempfile.TemporaryDirectory() as folder:
                measure_variant(Path(folder), variant, options, figures)
        with tempfile.TemporaryDirectory() as folder:
            figures["traceml", "kill"].append(seconds_lost_to_a_kill(Path(folder)))
    report(figures, options.rows)


if __name__ == "__main__":
    main()
