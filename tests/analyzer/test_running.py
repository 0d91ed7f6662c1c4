import os
import shutil
import subprocess
import sys
import time

from tests.processes import environment
from traceml.analyzer.analysis import analyze

JOB = """
import sys, time, traceml
traceml.init(mode="manual", run_dir=sys.argv[1])
while True:
    with traceml.trace_step():
        time.sleep(0.01)
"""


def test_a_live_run_its_copy_and_its_remains_are_told_apart(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    with subprocess.Popen([sys.executable, "-c", JOB, run], env=environment()) as job:
        try:
            while not [*run.glob("journal/*")] or analyze(run).summary.run.steps < 20:
                assert job.poll() is None
                time.sleep(0.3)
            assert analyze(run).summary.run.state == "running"
            shutil.copytree(run, copy)
            for journal in copy.glob("journal/*"):
                os.utime(journal, (0, time.time() - 3600))
            time.sleep(1.5)
            copied = analyze(copy)
            assert copied.summary.run.state == "running"
            assert "a copy of a run that is still going" in " ".join(copied.summary.notes)
            assert copied.aggregates.states[0].silent_s is None
        finally:
            job.kill()
    assert analyze(run).summary.run.state == "killed"
