"""How often `traceml diff` calls identical code changed, and how small a slowdown it catches.

    python -m benchmarks.diff_sensitivity

Every run is real training (the accuracy suite's plain job) in a freshly forked process, with the
recorder's default hooks. A round runs, in random order, the unchanged job four times and each
slowdown once. A slowdown is extra CPU work in one phase, as a percentage of the step measured
beforehand. A trial diffs five consecutive rounds of one variant against the same rounds of an
unchanged one, and counts as caught when the verdict is REGRESSION and the cause is the planted
phase.

Trials share runs: windows of rounds overlap, and each slowdown meets every unchanged variant. That
leaves a rate unbiased, but less precise than its count suggests. So the table also gives the
trials that share no slowed run and, for identical code, no run at all. Leave the machine idle.
"""

import argparse
import itertools
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.accuracy.cases import Chore, Job
from benchmarks.accuracy.forks import fork_server, prepare, stopwatch_ms
from traceml.analyzer.analyze import analyze
from traceml.analyzer.diff.comparison import Experiment, Limits, compare_summaries

REPEATS = 5
UNCHANGED = ("same1", "same2", "same3", "same4")
CHORES = {"input": "fetch", "forward": "forward", "backward": "backward", "other": "logging"}
CHANGED = ("REGRESSION", "IMPROVEMENT")


def record_rounds(folder, run, options):
    """For each variant, its summaries in the order of the rounds."""

    def record(job, place):
        if not (place / "stopwatch.json").exists():
            prepare(job, place)
            run(place, tool="traceml")
        return stopwatch_ms(place)

    plain = Job(steps=options.steps)
    step_ms = median(record(plain, folder / f"calibration-{index}") for index in range(3))
    jobs = dict.fromkeys(UNCHANGED, plain)
    for size, (phase, chore) in itertools.product(options.sizes, CHORES.items()):
        jobs[f"{phase}{size:g}"] = replace(plain, **{chore: Chore(step_ms * size / 100)})
    for index in range(options.rounds):
        for name in random.Random(index).sample(sorted(jobs), len(jobs)):
            record(jobs[name], folder / f"{name}-{index}")
    rounds = range(options.rounds)
    return {name: [analyze(folder / f"{name}-{i}/run").summary for i in rounds] for name in jobs}


def report(runs, options):
    def diffs(pairs, repeats=REPEATS, stride=1):
        return [
            compare_summaries(
                *(Experiment(name, tuple(runs[name][first : first + repeats])) for name in pair),
                Limits(fail_above=options.limit),
            ).diff
            for pair in pairs
            for first in range(0, options.rounds - repeats + 1, stride)
        ]

    def row(measure, target, every, apart=()):
        shares = [f"{sum(f)}/{len(f)} ({sum(f) / len(f):.1%})" if f else "" for f in (every, apart)]
        print(f"| {measure:44} | {target:11} | {shares[0]:16} | {shares[1]:16} |")

    print(f"| {'Measure':44} | {'Target':11} | {'All trials':16} | {'Separate trials':16} |")
    print(f"|{'-' * 46}|{'-' * 13}|{'-' * 18}|{'-' * 18}|")
    alike, disjoint = list(itertools.combinations(UNCHANGED, 2)), [UNCHANGED[:2], UNCHANGED[2:]]
    for repeats, target in ((REPEATS, "at most 5%"), (1, "")):
        trials = diffs(alike, repeats), diffs(disjoint, repeats, repeats)
        called = [[diff.verdict in CHANGED for diff in some] for some in trials]
        row(f"Identical code called changed, {repeats} a side", target, *called)
        if repeats > 1:
            named = [["By itself" in diff.why for diff in some] for some in trials]
            row("  and a phase named as changed", "", *named)
        for outcome in ("passed", "failed"):
            gated = [[diff.gates[0].outcome == outcome for diff in some] for some in trials]
            row(f"  and --fail-above {options.limit:g} {outcome}", "", *gated)

    smallest, reliable = None, True
    for size in sorted(options.sizes, reverse=True):
        every, apart, changes, named = [], [], [], []
        for phase, base in zip(CHORES, UNCHANGED, strict=True):
            slowed = f"{phase}{size:g}"
            trials = diffs((name, slowed) for name in UNCHANGED)
            changes += [diff.step_time.change_pct for diff in trials]
            named += [d.cause == phase or f"By itself, {phase}" in d.why for d in trials]
            for caught, some in ((every, trials), (apart, diffs([(base, slowed)], stride=REPEATS))):
                caught += [(diff.verdict, diff.cause) == ("REGRESSION", phase) for diff in some]
        row(f"{size:g}% slower (measured {median(changes):+.1f}%), caught", "", every, apart)
        row("  or at least its phase named", "", named)
        reliable = reliable and sum(every) >= 0.9 * len(every)
        smallest = size if reliable else smallest
    found = f"{smallest:g}%" if smallest else "none of these"
    print(f"\nSmallest slowdown caught and blamed nine times in ten: {found}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=15, help=f"at least {REPEATS}")
    parser.add_argument("--sizes", type=float, nargs="+", default=[5, 10, 25], help="percent")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--limit", type=float, default=15, help="for --fail-above")
    parser.add_argument("--keep", type=Path, help="record into this folder, and resume from it")
    options = parser.parse_args()
    if options.rounds < REPEATS:
        parser.error(f"--rounds must be at least {REPEATS}")
    with tempfile.TemporaryDirectory() as temporary, fork_server() as run:
        runs = record_rounds((options.keep or Path(temporary)).absolute(), run, options)
    report(runs, options)


if __name__ == "__main__":
    main()
