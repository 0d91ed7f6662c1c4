"""How the analyzer copes with cluster-sized runs, and how quickly it answers on small ones.

    python -m benchmarks.scale [--folder DIR] [--sizes 1,10,100] [--samples]

Builds runs of 1, 10 and 100 million rank-steps in the recorder's layout, each with one slow rank
and a drift, and runs of 1 and 10 million steps on one rank with a drift. Each command runs in a
fresh process, start-up included, and its peak memory is the kernel's count. The yardstick is one
DuckDB query that sums the twelve timing columns of the same files, timed inside its process. The
files are in the page cache for both. Times are the median of --repeats interleaved runs.

--samples adds what a recording of that length holds beside its steps: four stack samples and one
system sample a second from each rank. The yardstick does not read those.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from traceml.format.layout import RankInfo, Span, write_info
from traceml.format.schema import PHASES, TIMINGS
from traceml.format.segments import ROW_GROUP_ROWS, write_segment

# Millions of rank-steps -> (ranks, steps)
SHAPES = {1: [(10, 100_000), (1, 1_000_000)], 10: [(100, 100_000), (1, 10_000_000)]}
SHAPES[100] = [(1_024, 100_000)]
SLOW_RANK = 7
USUAL_US = {"input": 2e3, "forward": 30e3, "backward": 60e3, "optimizer": 8e3, "other": 1e3}
SAMPLE = Path(__file__).parent.parent / "sample_traces" / "input_bound"


def own_us(rank: int, steps: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(rank)
    drift = np.linspace(1, 1.6, steps)
    slow = 1.5 if rank == SLOW_RANK else 1
    factors = {"forward": slow * drift, "backward": slow * drift}
    return {
        phase: (us * factors.get(phase, 1) * random.lognormal(0, 0.02, steps)).astype(np.int64)
        for phase, us in USUAL_US.items()
    }


def write_samples(path: Path, rank: int, start_us: np.ndarray) -> None:
    random = np.random.default_rng([rank, 2])
    for name, gap_us in (("stacks", 250_000), ("system", 1_000_000)):
        time_us = np.arange(start_us[0], start_us[-1], gap_us)
        count = len(time_us)
        columns = {"attempt": pa.repeat(0, count), "rank": pa.repeat(rank, count)}
        columns |= {"step": start_us.searchsorted(time_us, "right") - 1, "time_us": time_us}
        if name == "stacks":
            line = random.integers(0, 40, count)
            places = pa.array(f"model.py:{n} in forward" for n in range(40)).take(line)
            phases = pa.array(list(USUAL_US)).take(line % len(USUAL_US))
            columns |= {"us": random.integers(125_000, 375_000, count), "phase": phases}
            columns |= {"location": places, "stack": places}
        else:
            usual = {"cpu_percent": 95, "thread_cpu_percent": 90, "thread_runqueue_percent": 0.2}
            usual |= {"voluntary_switches_per_s": 400, "involuntary_switches_per_s": 5}
            usual |= {"workers_cpu_percent": 120, "gpu_util_percent": 90, "gpu_power_w": 600}
            columns |= {
                key: (value * random.lognormal(0, 0.02, count)).astype(np.float32)
                for key, value in usual.items()
            }
            columns |= {"rss_bytes": pa.repeat(2**31, count), "threads": pa.repeat(12, count)}
        write_segment(path / name / Span(0, rank, 0, 63).segment_name, name, [pa.table(columns)])


def build(path: Path, ranks: int, steps: int, samples: bool) -> None:
    slowest = np.zeros(steps, np.int64)
    for rank in range(ranks):
        np.maximum(slowest, sum(own_us(rank, steps).values()), out=slowest)
    for rank in range(ranks):
        us = dict.fromkeys(PHASES, np.zeros(steps, np.int64)) | own_us(rank, steps)
        if ranks > 1:
            collective = np.random.default_rng([rank, 1]).integers(2_000, 2_400, steps)
            us["sync"] = slowest - sum(us.values()) + collective
        wall = sum(us.values())
        step = np.arange(steps)
        start = 1_700_000_000_000_000 + wall.cumsum() - wall
        same = {"attempt": 0, "rank": rank, "clock": "host", "status": "ok", "samples": 32}
        same |= {"batches": 1, "collectives": 1}
        table = pa.table(
            {name: pa.repeat(value, steps) for name, value in same.items()}
            | {"step": step, "start_us": start, "wall_us": wall}
            | {"epoch": step // 5_000, "epoch_start": step % 5_000 == 0}
            | {"rss_bytes": 2**31 + 4096 * (step // 100 % 7)}
            | {f"{phase}_us": values for phase, values in us.items()}
        )
        # The recorder merges its segments in tiers, which leaves a few long ones.
        for index, first in enumerate(range(0, steps, 16 * ROW_GROUP_ROWS)):
            name = Span(0, rank, 64 * index, 64 * index + 63).segment_name
            write_segment(path / "steps" / name, "steps", [table.slice(first, 16 * ROW_GROUP_ROWS)])
        if samples:
            write_samples(path, rank, start)
        times = {"start_us": int(start[0]) - 10**7, "end_us": int(start[-1] + wall[-1])}
        place = {"world_size": ranks, "host": f"node{rank // 8}"}
        write_info(path, RankInfo(0, rank, "auto", "completed", step_rows=steps, **times, **place))


class Cost(NamedTuple):
    seconds: float
    cpu_s: float
    peak_gb: float
    output: str


def measure(*args: object) -> Cost:
    """Runs one Python process."""
    began = time.perf_counter()
    command = [sys.executable, *map(str, args)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - began, cpu_s, usage.ru_maxrss * 1024 / 1e9, output)


def traceml(*args: object) -> Cost:
    return measure("-m", "traceml", *args)


def one_pass_s(run: Path) -> float:
    query = f"select {', '.join(f'sum({t}_us)' for t in TIMINGS)} from '{run}/steps/*.parquet'"
    code = (
        "import duckdb, time; c = duckdb.connect(); c.execute('set enable_progress_bar = false');"
        f"t = time.perf_counter(); c.execute({query!r}).fetchall(); print(time.perf_counter() - t)"
    )
    return float(measure("-c", code).output)


def found(summary: dict) -> str:
    findings = summary["findings"]
    names = ["drift" for f in findings if (f["status"], f["cause"]) == ("SLOWDOWN", "gradual")]
    names += [f"rank {f['ranks']}" for f in findings if "STRAGGLER" in f["status"]]
    return ", ".join(names) or "nothing"


def start_up() -> None:
    commands = {
        "importing the libraries": ["-c", "import duckdb, polars, typer"],
        "--help (0.25 s)": ["-m", "traceml", "--help"],
        "analyze of a sample (0.8 s)": ["-m", "traceml", "analyze", SAMPLE],
    }
    rounds = [[measure(*args).seconds for args in commands.values()] for _ in range(15)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for label, seconds in zip(commands, medians, strict=True):
        print(f"{label:<28}{seconds:7.2f} s {seconds / medians[0]:6.2f} of the first")


def other_commands(run: Path, scratch: Path) -> None:
    table = scratch / "table.parquet"
    columns = ", ".join(f"{t}_ms" for t in TIMINGS)
    traceml("sql", run, "-q", f"select step, rank, {columns} from steps", "-o", table)
    for label, args in {
        "analyze --steps 1000:2000": ("analyze", run, "--steps", "1000:2000"),
        # A quarter of a row group is the least that --ray gives to a task.
        "analyze --steps 16384:32768": ("analyze", run, "--steps", "16384:32768"),
        "analyze -o report.html": ("analyze", run, "-o", scratch / "report.html"),
        "diff": ("diff", run, run),
        "import of a Parquet table": ("import", table, "-o", scratch / "imported"),
    }.items():
        cost = traceml(*args)
        print(
            f"{label:<28}{cost.seconds:7.1f} s {cost.cpu_s:7.1f} CPU s {cost.peak_gb:6.2f} GB "
            "(target: under 2 GB)",
            flush=True,
        )
    size_mb = (scratch / "report.html").stat().st_size / 1e6
    print(f"{'report.html':<28}{size_mb:7.2f} MB (target: under 3 MB)")


def shapes(size: str) -> list[tuple[int, int]]:
    ranks, _, steps = size.partition("x")
    return [(int(ranks), int(steps))] if steps else SHAPES[int(size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="keep the built runs here, and reuse them")
    parser.add_argument("--sizes", default="1,10,100", help="millions of rows, or RANKSxSTEPS")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--samples", action="store_true", help="add stack and system samples")
    parser.add_argument("--analyze-only", action="store_true")
    parser.add_argument("--build", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.build:
        path, ranks, steps = options.build
        return build(Path(path), int(ranks), int(steps), options.samples)
    flags = ["--samples"] * options.samples
    scratch = Path(tempfile.mkdtemp(prefix="traceml-scale-"))
    try:
        start_up()
        print("\nranks       steps  one pass  analyze  ratio  s/M rows  CPU s  peak GB  found")
        for ranks, steps in (s for size in options.sizes.split(",") for s in shapes(size)):
            run = (options.folder or scratch) / f"{ranks}x{steps}{'-samples' * options.samples}"
            if not run.exists():
                # In a process of its own: a child's peak memory starts from its parent's.
                measure("-m", "benchmarks.scale", "--build", run, ranks, steps, *flags)
            one_pass_s(run)  # fills the page cache
            pairs = [
                (one_pass_s(run), traceml("analyze", run, "--format", "json"))
                for _ in range(options.repeats)
            ]
            passes, costs = zip(*pairs, strict=True)
            floor = statistics.median(passes)
            seconds = statistics.median(cost.seconds for cost in costs)
            cpu_s = statistics.median(cost.cpu_s for cost in costs)
            print(
                f"{ranks:5} {steps:11,} {floor:7.2f} s {seconds:6.2f} s {seconds / floor:6.1f} "
                f"{seconds * 1e6 / (ranks * steps):9.2f} {cpu_s:6.1f} "
                f"{max(cost.peak_gb for cost in costs):8.2f}  {found(json.loads(costs[0].output))}",
                flush=True,
            )
        print(
            f"targets: ratio at most 8 at the largest size; under 1 GB; rank {SLOW_RANK}, drift\n"
        )
        if not options.analyze_only:
            other_commands(run, scratch)
    finally:
        shutil.rmtree(scratch)
    return None


if __name__ == "__main__":
    main()
