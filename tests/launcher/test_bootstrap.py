"""The file that `traceml run` slips into every Python process of a job."""

import json
import subprocess
import venv

import pytest

from tests.launcher.jobs import script
from tests.processes import cli, environment, python
from traceml.launcher.launch import BOOTSTRAP

STATE = "import json, sys; print(json.dumps([sys.path, sorted(sys.modules)]))"


def test_a_process_without_torch_loads_nothing_more_and_has_the_same_path():
    bare_path, bare_modules = json.loads(python("-c", STATE, env={"PYTHONPATH": ""}).stdout)
    path, modules = json.loads(python("-c", STATE, env={"PYTHONPATH": BOOTSTRAP}).stdout)
    assert path == bare_path
    assert {*modules} - {*bare_modules} <= {"sitecustomize"}


def test_an_existing_sitecustomize_still_runs_once_even_under_two_launchers(tmp_path):
    script(tmp_path, "print('customized'); answer = 42", name="site/sitecustomize.py")
    path = f"{BOOTSTRAP}:{BOOTSTRAP}:{tmp_path / 'site'}"
    done = python("-c", "import sitecustomize as s; print(s.answer)", env={"PYTHONPATH": path})
    assert (done.stdout, done.stderr) == ("customized\n42\n", "")


def test_the_users_pythonpath_is_kept(tmp_path):
    script(tmp_path, "answer = 42", name="lib/settings.py")
    script(tmp_path, "import settings; print(settings.answer)")
    done = cli("run", "train.py", cwd=tmp_path, env={"PYTHONPATH": "lib"})
    assert done.stdout.startswith("42\n")


@pytest.mark.parametrize("namesake", [False, True], ids=["no traceml", "another traceml"])
def test_a_python_of_another_environment_runs_on_with_one_warning(tmp_path, namesake):
    venv.create(tmp_path / "other")
    script(tmp_path, "answer = 42", name="torch/__init__.py")
    if namesake:
        script(tmp_path, "print('imported')", name="traceml/__init__.py")
    job = """
        import importlib.util
        assert importlib.util.find_spec("torch").origin
        import torch
        print(torch.answer, type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)
    """
    done = subprocess.run(
        [tmp_path / "other/bin/python", script(tmp_path, job)],
        env=environment(PYTHONPATH=BOOTSTRAP),
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == "42 SourceFileLoader SourceFileLoader\n"
    assert len(done.stderr.splitlines()) == 1
    assert "not installed" in done.stderr
