"""The commands that analyze run without the POSIX names listed here, which Windows lacks."""

from tests.importers.sources import simple_profile
from tests.processes import ROOT, python

SCRIPT = """
import os, signal, sys

# Libraries choose their own way for each platform, so they are loaded first.
import duckdb, fsspec, jinja2, numpy, polars, psutil, pyarrow.parquet, rich.console, typer

for name in "SIGQUIT SIGUSR1 SIGWINCH SIGTSTP SIGPIPE SIGCHLD SIGALRM".split():
    delattr(signal, name)
for name in "O_NONBLOCK O_CLOEXEC O_DIRECTORY O_NOFOLLOW fork getuid killpg pread setsid".split():
    delattr(os, name)
sys.modules.update(dict.fromkeys(["fcntl", "termios", "resource", "pwd", "readline"]))

from traceml.cli import app

run = sys.argv[1]
for words in (
    ["import", "steps.csv", "-o", "empty"],
    ["analyze", "trace.json"],
    ["analyze", run, "-o", "report.html", "-o", "report.md"],
    ["sql", "empty", "-q", "select 'rows: ' || count(*) from steps"],
    ["diff", run, run],
    ["export", run, "-o", "timeline.json"],
):
    assert not app(words, standalone_mode=False)
"""


def test_analyze_sql_diff_import_and_export_run_without_these_names(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "steps.csv").write_text("step,wall_ms\n1,5\n0,5\n")
    simple_profile().save(tmp_path / "trace.json")
    done = python("-c", SCRIPT, ROOT / "sample_traces" / "ddp_straggler", cwd=tmp_path)
    for shown in ("Imported 2 step rows", "Verdict", "rows: 2", "NO CHANGE"):
        assert shown in done.stdout
    assert done.stderr.count("Wrote") == 3
