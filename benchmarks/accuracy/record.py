"""Runs the jobs under each tool.

    FOLDER/<tool>/<case>-<repeat>/   job.json, log.txt, run/, and result.json once it is whole

Importing torch takes longer than a job trains. So a few jobs start together and wait at a gate,
and then train one at a time on an otherwise idle machine.
"""

import contextlib
import dataclasses
import fcntl
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.accuracy.cases import Case, Job

SCRIPT = Path(__file__).with_name("job.py")
TOGETHER = 6
START_TIMEOUT_S = 300
JOB_TIMEOUT_S = 180
# A hang is ten seconds without progress. This leaves room for the steps before it.
HANG_KILLED_AFTER_S = 13
# The job's own stopwatch leaves out this many steps as warm-up.
WARMUP_STEPS = 5
# Without its fault a job is steady, so fewer steps measure it as well.
FIXED_STEPS = 100
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def record(folder: Path, cases: list[Case], repeats: list[int], peer_python: Path | None) -> None:
    os.environ.update(ENVIRONMENT)
    folder = folder.absolute() / ("peer" if peer_python else "traceml")
    pending = [
        (case, place)
        for repeat in repeats
        for case in cases
        if not ((place := folder / f"{case.name}-{repeat}") / "result.json").exists()
    ]
    for first in range(0, len(pending), TOGETHER):
        with contextlib.ExitStack() as stack:
            started = [
                (case, place, *_start(stack, case.job, place, peer_python))
                for case, place in pending[first : first + TOGETHER]
            ]
            if not peer_python and any(case.fixed for case, *_ in started):
                forked(os.getpid).join()  # so that the fork server imports torch now
            for case, place, process, _ in started:
                _await_ready(case.job, place, process)
            for case, place, process, gate in started:
                began = time.monotonic()
                _train(case.job, process, gate)
                result = {"exit_code": process.returncode, "step_ms": stopwatch_ms(place)}
                if case.fixed and not peer_python:
                    result["fixed_step_ms"] = _time_fixed(case.fixed, place / "fixed")
                (place / "last.pt").unlink(missing_ok=True)
                (place / "result.json").write_text(json.dumps(result))
                print(f"{place.name}: {time.monotonic() - began:.1f} s", file=sys.stderr)


def prepare(job: Job, place: Path) -> None:
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir(parents=True)
    (place / "job.json").write_text(json.dumps(dataclasses.asdict(job)))
    (place / "gate").touch()


def _start(stack: contextlib.ExitStack, job: Job, place: Path, peer_python: Path | None):
    prepare(job, place)
    gate = stack.enter_context((place / "gate").open())
    fcntl.flock(gate, fcntl.LOCK_EX)
    ranks = [f"--nproc-per-node={job.ranks}"] if job.ranks > 1 else []
    if peer_python:
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            ports = a.getsockname()[1], b.getsockname()[1]
        command = [peer_python.absolute().with_name("traceml"), "run", SCRIPT, *ranks]
        command += [f"--aggregator-port={ports[0]}", f"--master-port={ports[1]}"]
        command += ["--logs-dir", place, "--run-name=run", "--args", place, "--peer"]
    else:
        command = [sys.executable, "-m", "traceml", "run", SCRIPT, *ranks]
        command += ["--run-dir", place / "run", "--args", place]
    with (place / "log.txt").open("w") as log:
        process = subprocess.Popen(
            command, cwd=place, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    stack.callback(_kill, process)
    return process, gate


def _await_ready(job: Job, place: Path, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while len(list(place.glob("ready-*"))) < job.ranks:
        if process.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"{place.name} did not start. See {place / 'log.txt'}")
        time.sleep(0.05)


def _train(job: Job, process: subprocess.Popen, gate) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(job.neighbours):
            stack.callback(_kill, subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        fcntl.flock(gate, fcntl.LOCK_UN)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(JOB_TIMEOUT_S if job.hang_at is None else HANG_KILLED_AFTER_S)
    process.terminate()  # as a scheduler would, if it is still running
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(JOB_TIMEOUT_S)


def _kill(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()


def stopwatch_ms(place: Path) -> float | None:
    if not (stopwatch := place / "stopwatch.json").exists():
        return None
    ends = json.loads(stopwatch.read_text())[WARMUP_STEPS - 1 :]
    return 1000 * (ends[-1] - ends[0]) / (len(ends) - 1)


def _time_fixed(job: Job, place: Path) -> float | None:
    """The job's mean step, unrecorded."""
    job = dataclasses.replace(job, steps=min(job.steps, FIXED_STEPS))
    prepare(job, place)
    for process in [forked(run_rank, place, rank) for rank in range(job.ranks)]:
        process.join(JOB_TIMEOUT_S)
        process.kill()
    return stopwatch_ms(place)


def forked(function, *args):
    """Start `function` in a fresh process that need not import torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.accuracy.job", "pyarrow.parquet"])
    process = context.Process(target=function, args=args)
    process.start()
    return process


def run_rank(place: Path, rank: int) -> None:
    from benchmarks.accuracy import job

    os.environ["RANK"] = str(rank)
    # Loader workers would otherwise inherit our start method, which the recorded job does not use.
    multiprocessing.set_start_method(None, force=True)
    job.main(place)
