import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

from tests.processes import environment
from traceml.analyzer.analyze import analyze
from traceml.analyzer.storage.states import rank_states
from traceml.analyzer.storage.store import open_store
from traceml.format import liveness
from traceml.format.layout import JOURNAL_DIR, RankInfo, Span, write_info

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


def begin_journal(run):
    (run / JOURNAL_DIR).mkdir()
    (run / JOURNAL_DIR / Span(0, 0, 0, 0).journal_name).touch()


def running_as(pid):
    return RankInfo(0, 0, "auto", "running", world_size=1, host=socket.gethostname(), pid=pid)


def test_a_rank_that_has_a_journal_and_no_file_yet_is_not_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "GROWTH_WAIT_S", 120)
    begin_journal(tmp_path)
    threading.Timer(0.5, write_info, (tmp_path, running_as(os.getpid()))).start()
    summary = analyze(tmp_path, last=100).summary
    assert (summary.run.state, summary.verdict.severity) == ("running", "info")
    assert "half-copied" not in " ".join(summary.notes)


def test_a_journal_whose_file_never_comes_is_of_a_killed_rank(tmp_path):
    begin_journal(tmp_path)
    assert analyze(tmp_path).summary.run.state == "killed"


def test_a_rank_that_ends_while_the_run_is_read_is_not_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        write_info(tmp_path, info := running_as(ended.pid))
    store = open_store(tmp_path)
    assert [rank.state for rank in rank_states(store)] == ["killed"]
    write_info(tmp_path, replace(info, state="completed"))
    assert [rank.state for rank in rank_states(store)] == ["running"]
