import csv
import io
import json
import os
import pty
import subprocess
import sys

import polars as pl
import pytest

import traceml
from tests.build import build_run, step_rows, write_run
from tests.processes import cli, python
from traceml.analyzer import views

NAME = "=cmd|\"\x1b[31m'); drop view steps; --"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    own = [{"step": 3, "clock": clock, "phase": NAME, "us": 400} for clock in ("host", "device")]
    metrics = [{"step": 1, "name": "loss", "value": value} for value in (float("nan"), 0.5)]
    path = tmp_path_factory.mktemp("runs") / "base"
    return write_run(path, step_rows(10, 2, noise=0), phases=own, metrics=metrics)


def test_every_column_of_every_view_is_described(run):
    loaded = traceml.load(run)
    for name in views.NAMES:
        assert loaded.sql(f"from {name} limit 1").columns == list(views.view(name).columns)


def test_own_phases_are_taken_out_of_other(run):
    rows = traceml.load(run).sql("select phase, ms from phases where step = 3 and rank = 0")
    phases = dict(rows.rows())
    assert (phases[NAME], phases["other"], len(rows)) == (0.4, 0.6, 12)
    assert sum(phases.values()) == pytest.approx(101)


def test_a_sum_of_integers_is_an_integer(run):
    assert traceml.load(run).sql("select sum(step) as n from steps").schema == {"n": pl.Int64}


def test_several_runs_are_told_apart_even_if_their_folders_have_one_name(run, tmp_path):
    other = build_run(tmp_path / "head", 5)
    query = "select run, count(*) from steps group by all order by 2"
    assert traceml.load(run, other).sql(query).rows() == [("head", 5), ("base", 20)]
    twin = build_run(tmp_path / "base", 5)
    assert traceml.load(run, twin).sql(query).rows() == [(str(twin), 5), (str(run), 20)]


def test_json_is_an_array_of_objects_and_the_query_may_come_from_standard_input(run):
    query = "select step, value, 1.5 as exact from metrics order by value"
    assert json.loads(cli("sql", run, "--format", "json", input=query).stdout) == [
        {"step": 1, "value": 0.5, "exact": 1.5},
        {"step": 1, "value": None, "exact": 1.5},
    ]


def test_names_stay_text_in_every_format(run, tmp_path):
    query = "select phase, -ms as ms from phases where phase like '=%'"
    files = [tmp_path / f"out.{extension}" for extension in ("csv", "txt", "json", "parquet")]
    cli("sql", run, "-q", query, *(word for file in files for word in ("-o", file)))
    assert list(csv.reader(io.StringIO(files[0].read_text())))[1] == ["'" + NAME, "-0.4"]
    assert "\\x1b[31m" in files[1].read_text()
    assert json.loads(files[2].read_text()) == pl.read_parquet(files[3]).to_dicts()
    assert pl.read_parquet(files[3])["phase"][0] == NAME


def test_the_prompt_lists_views_and_columns_and_survives_a_bad_query(run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "traceml", "sql", str(run)]
    with subprocess.Popen(command, stdin=theirs, stdout=-1, stderr=-2, text=True) as process:
        os.write(ours, b".views\n.columns steps\nselec;\nselect 6 *\n7007 as x;\n.quit\n")
        output = process.communicate(timeout=120)[0]
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0
    for expected in ("environment", "gpu_peak_bytes", "syntax error", "42042"):
        assert expected in output


@pytest.mark.parametrize("call", ["run.summary()", "run.sql(endless)"])
def test_ctrl_c_during_a_query_is_a_keyboard_interrupt_and_the_next_one_works(tmp_path, call):
    code = f"""
import os, signal, sys, threading
import polars, traceml
from traceml.analyzer import analyze as analysis
run = traceml.load(sys.argv[1])
connection = run._database.connection
connection.execute("set threads = 4")
def soon():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    return 0
connection.create_function("ctrl_c", soon, [], "BIGINT", side_effects=True)
endless = "set variable sent = ctrl_c(); select sum(hash(range)) from range(10000000000000)"
analysis.read = lambda connection, *_: connection.execute(endless).fetchall()
for _ in range(5):
    try:
        {call}
    except KeyboardInterrupt:
        print(run.sql("select count(*) from steps").item())
"""
    assert python("-c", code, build_run(tmp_path, 20), timeout=90).stdout.split() == ["20"] * 5


def test_a_query_works_in_an_exit_handler(run):
    code = """
import atexit, sys, traceml
run = traceml.load(sys.argv[1])
atexit.register(lambda: print(run.sql("select count(*) from steps").item()))
"""
    assert python("-c", code, run).stdout == "20\n"


def test_ctrl_c_stops_a_result_that_is_being_written(tmp_path):
    code = """
import os, signal, threading
from traceml.analyzer.report.query_results import WRITERS
from traceml.cli import main
def write(*args, write=WRITERS["csv"]):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    write(*args)
WRITERS["csv"] = write
main()
"""
    query = "select sum(hash(range)) from range(10000000000000)"
    run, output = build_run(tmp_path / "run", 20), tmp_path / "out" / "rows.csv"
    python("-c", code, "sql", run, "-q", query, "-o", output, code=130, timeout=60)
    assert not list(output.parent.iterdir())
