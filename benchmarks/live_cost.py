"""What a live view costs in a run's first minute and in its tenth hour.

    python -m benchmarks.live_cost [--hours 10] [--ranks 2] [--rate 10] [--seconds 20]

Each run is written by the recorder's own journal and seal code, with steps, stack samples, system
samples and heartbeats at their real rates but without the waiting, and is left open as a running
job leaves it. The two runs are then followed one after the other, by the process that the terminal
panel and the notebook use, while they keep growing in real time. The figures are that process's CPU
time, from its first paced refresh until at least --seconds later, over whole refreshes. Start-up
and the first three refreshes, which come a second apart, are reported on their own.
"""

import argparse
import os
import queue
import random
import socket
import tempfile
import time
from pathlib import Path

import psutil

from traceml.analyzer.live.feed import feed
from traceml.format.columns import row_columns
from traceml.format.layout import Heartbeat, RankInfo
from traceml.format.schema import PHASES
from traceml.format.seal import seal_full_journals
from traceml.recorder.writer.rank_files import RankFiles

SHARES = {"input": 0.05, "forward": 0.3, "backward": 0.5, "sync": 0.05, "optimizer": 0.1}
WHERE = "train.py:40 in main"
STACK = "\n".join(f"model.py:{line} in forward" for line in range(8))
UNPACED_REFRESHES = 3


class Job:
    """Writes what the ranks of a job would, a second at a time."""

    def __init__(self, folder, ranks, rate, age_s):
        self.rate, self.seconds, self.random = rate, 0, random.Random(0)
        self.epoch_ns = time.time_ns() - age_s * 10**9
        started_us = round(psutil.Process().create_time() * 1e6)
        here = {"world_size": ranks, "host": socket.gethostname(), "pid": os.getpid()}
        for name in ("journal", "ranks"):
            (folder / name).mkdir(parents=True)
        self.ranks = [
            RankFiles(
                folder,
                RankInfo(0, rank, "auto", "running", start_us=started_us, **here),
                self.epoch_ns,
            )
            for rank in range(ranks)
        ]
        for _ in range(age_s):
            self.advance()

    def advance(self):
        step_ns, first = 10**9 // self.rate, self.seconds * self.rate
        now_us = self.epoch_ns // 1000 + self.seconds * 10**6
        beat = Heartbeat(time.time_ns() // 1000, first, 0, "forward", 0, {}, 0, 0, WHERE, STACK)
        sample = {"step": first, "time_us": now_us, "cpu_percent": 99.0, "rss_bytes": 2**30}
        for files in self.ranks:
            steps = [
                (
                    step,
                    step * step_ns,
                    self.phases(step_ns),
                    2047,
                    False,
                    64,
                    None,
                    None,
                    0,
                    False,
                    1,
                    1,
                )
                for step in range(first, first + self.rate)
            ]
            files.append("steps", steps, 2**30)
            files.append("stacks", [(first, now_us, 250_000, "forward", WHERE, STACK)] * 4)
            files.append("system", [tuple(sample.get(name) for name in row_columns("system"))])
            files.write(beat)
            files.write(beat)
            seal_full_journals(files.run_dir, files.key)
        self.seconds += 1

    def phases(self, step_ns):
        return [int(SHARES.get(x, 0) * step_ns * self.random.uniform(0.97, 1.03)) for x in PHASES]


def measure(folder, job, seconds):
    """CPU seconds of the start, CPU seconds per refresh, and the share of a core."""
    marks = queue.SimpleQueue()

    def note(update):
        (process,) = psutil.Process().children()
        marks.put((update, time.monotonic(), sum(process.cpu_times()[:2])))

    seen = []
    with feed(str(folder), note):
        while (
            len(seen) <= UNPACED_REFRESHES + 1 or seen[-1][0] - seen[UNPACED_REFRESHES][0] < seconds
        ):
            time.sleep(1)
            job.advance()
            while not marks.empty():
                update, *mark = marks.get()
                assert update.summary and update.summary.run.state == "running", update
                seen.append(mark)
    (began, before), (ended, after) = seen[UNPACED_REFRESHES], seen[-1]
    refreshes = len(seen) - 1 - UNPACED_REFRESHES
    return (
        seen[UNPACED_REFRESHES - 1][1],
        (after - before) / refreshes,
        (after - before) / (ended - began),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hours", type=float, default=10)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rate", type=int, default=10, help="steps a second")
    parser.add_argument("--seconds", type=float, default=20, help="how long to follow each run")
    args = parser.parse_args()

    print(f"{args.ranks} ranks, {args.rate} steps a second\n")
    print("| Age of the run | Steps | Start, CPU s | Refresh, CPU ms | Core (target < 5%) |")
    print("|---|--:|--:|--:|--:|")
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, age_s in (("1 min", 60), (f"{args.hours:g} h", round(args.hours * 3600))):
            folder = Path(scratch, str(len(costs)))
            job = Job(folder, args.ranks, args.rate, age_s)
            start_s, refresh_s, share = measure(folder, job, args.seconds)
            costs.append(refresh_s)
            figures = f"{start_s:.2f} | {1000 * refresh_s:.0f} | {share:.1%}"
            print(f"| {name} | {age_s * args.rate:,} | {figures} |", flush=True)
    print(f"\nA late refresh costs {costs[1] / costs[0]:.2f} times an early one (target: about 1).")


if __name__ == "__main__":
    main()
