"""What `traceml run` accepts, and what it says to the rest."""

import json

import pytest

from tests.launcher.jobs import infos, script, summary
from tests.processes import cli

ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


@pytest.mark.parametrize(
    ("words", "received"),
    [
        ("--disable-traceml train.py --mode=summary", []),
        (
            "train.py --disable-traceml --args --lr 3 --mode x -h",
            ["--lr", "3", "--mode", "x", "-h"],
        ),
        ("--disable-traceml train.py --args -- -- --args", ["--", "--args"]),
        ("--disable-traceml -- python train.py --args --help", ["--args", "--help"]),
    ],
)
def test_the_job_gets_exactly_its_own_arguments(tmp_path, words, received):
    script(tmp_path, ECHO)
    assert json.loads(cli("run", *words.split(), cwd=tmp_path).stdout) == received


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give a script or a command"),
        ("train.py --lr 3", "Only what follows --args"),
        ("train.py --nproc_per_node=2", "Did you mean --nproc-per-node?"),
        ("train.py config.yaml", "train.py --args config.yaml"),
        ("train.py -- --lr 3", "train.py --args --lr 3"),
        ("absent.py", "no script absent.py"),
        ("torchrun train.py", "Put -- before it"),
        ("-- no-such-program", "no such program"),
        ("train.py --run-dir memory://runs", "Record to a folder"),
        ("train.py --tag lr", "KEY=VALUE"),
        ("train.py --nproc-per-node 0", "--nproc-per-node"),
        ("train.py --mode loud", "summary"),
    ],
)
def test_bad_usage_names_the_fix_and_starts_nothing(tmp_path, words, message):
    script(tmp_path, ECHO)
    done = cli("run", *words.split(), cwd=tmp_path, code=2)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("flags", "env"), [(["--disable-traceml"], {}), ([], {"TRACEML_DISABLED": "1"})]
)
def test_a_disabled_launch_leaves_no_trace(tmp_path, flags, env):
    script(tmp_path, "import os; print(os.environ['TRACEML_DISABLED']); raise SystemExit(5)")
    done = cli("run", "train.py", *flags, cwd=tmp_path, env=env, code=5)
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_each_launch_gets_a_directory_named_after_its_script(tmp_path):
    script(tmp_path, "raise SystemExit(4)", name="jobs/fit.py")
    cli("run", "jobs/fit.py", cwd=tmp_path, code=4)
    cli("run", "--", "python", "-u", "jobs/fit.py", cwd=tmp_path, code=4)
    runs = list((tmp_path / "traceml_runs").glob("fit-2*"))
    assert [[info["exit_code"] for info in infos(run, "launches")] for run in runs] == [[4], [4]]


def test_the_run_directory_may_come_from_the_environment(tmp_path):
    done = cli(
        *("run", "--", "sh", "-c", "cd /; echo $TRACEML_RUN_DIR"),
        cwd=tmp_path,
        env={"TRACEML_RUN_DIR": "here"},
    )
    assert done.stdout.startswith(f"{tmp_path / 'here'}\n")
    assert "nothing was recorded" in done.stderr
    assert summary(tmp_path / "here")["verdict"]["status"] == "INSUFFICIENT DATA"


def test_the_dashboard_mode_gives_an_address_and_keeps_the_exit_code(tmp_path):
    done = cli("run", "--mode=dashboard", "--", "sh", "-c", "exit 3", cwd=tmp_path, code=3)
    assert "dashboard at http://" in done.stderr
