"""Runs jobs in fresh processes forked from one that has imported torch, which takes seconds.

As a script, this is that process. It may run under another project's interpreter.
"""

import atexit
import dataclasses
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
JOB_TIMEOUT_S = 180
# The job's own stopwatch leaves out this many steps as warm-up.
WARMUP_STEPS = 5


def prepare(job, place: Path) -> None:
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir(parents=True)
    (place / "job.json").write_text(json.dumps(dataclasses.asdict(job)))
    (place / "gate").touch()


def stopwatch_ms(place: Path) -> float | None:
    """The mean step of a job that finished."""
    if not (stopwatch := place / "stopwatch.json").exists():
        return None
    ends = json.loads(stopwatch.read_text())[WARMUP_STEPS - 1 :]
    return 1000 * (ends[-1] - ends[0]) / (len(ends) - 1)


def gauge_s(place: Path) -> float:
    """The mean CPU time of the model's head, on the rank where it took longest in each step."""
    ranks = [json.loads(path.read_text())[WARMUP_STEPS:] for path in place.glob("gauge-*.json")]
    return fmean(map(max, zip(*ranks, strict=True)))


@contextmanager
def fork_server(python=sys.executable):
    """Yields `run(place, ranks, tool, **variables)`, which returns when the job has ended.

    `tool` is "traceml", "peer" or None.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, __file__], env=os.environ | ENVIRONMENT, **pipes) as server:

        def run(place, ranks=1, tool=None, **variables):
            print(json.dumps([str(place), ranks, tool, variables]), file=server.stdin, flush=True)
            if server.stdout.readline().strip() != "0":
                raise SystemExit(f"{place.name} failed. See {place / 'log.txt'}")

        server.stdout.readline()  # it has imported torch
        yield run


def _serve():
    import job

    print(flush=True)
    for line in sys.stdin:
        place, ranks, tool, variables = json.loads(line)
        children = []
        for rank in range(ranks):
            children.append(os.fork())
            if not children[-1]:
                counts = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
                own = {"RANK": rank, "LOCAL_RANK": rank, **counts} if ranks > 1 else {}
                os.environ.update({key: str(value) for key, value in (variables | own).items()})
                _train(job, Path(place), tool)
        print(sum(os.waitpid(child, 0)[1] != 0 for child in children), flush=True)


def _train(job, place, tool):
    signal.alarm(JOB_TIMEOUT_S)
    log = os.open(place / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    if tool == "traceml":
        from traceml.launcher.launch import BOOTSTRAP

        # What `traceml run` arranges in each process of a job.
        os.environ.update(TRACEML_RUN_DIR=str(place / "run"), _TRACEML_MODE="auto")
        runpy.run_path(str(BOOTSTRAP / "sitecustomize.py"), run_name="sitecustomize")
    job.main(place, peer=tool == "peer")
    # Tracers finish in their exit handlers. Tearing torch down after that takes a second.
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    _serve()
