"""The job keeps its input, terminal, signals and exit code."""

import json
import os
import signal
import subprocess

import pexpect
import pytest

from tests.launcher.jobs import TRACEML, infos, script, started, wait_until
from tests.processes import cli, environment

# Counts each delivery: handlers would fold two that come close together into one.
# SIGUSR2 ends it. The launcher forwards in order, so a second copy would have come by then.
COUNTS_SIGNALS = """
import os, pathlib, signal, sys
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
if "own-group" in sys.argv:
    os.setpgid(0, 0)
log = pathlib.Path("signals")
log.write_text("")
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    with log.open("a") as file:
        print(number.name, file=file)
sys.exit(9)
"""


@pytest.fixture
def signals(tmp_path):
    script(tmp_path, COUNTS_SIGNALS)
    return tmp_path / "signals"


def in_terminal(*args, cwd):
    return pexpect.spawn(
        TRACEML[0],
        [*TRACEML[1:], *args],
        cwd=cwd,
        env=environment(TERM="xterm"),
        encoding="utf-8",
        timeout=180,
        dimensions=(40, 100),
    )


def test_input_descriptors_and_exit_code_are_the_jobs_own(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"from a descriptor")
    os.close(writer)
    script(tmp_path, f"print(input(), open({reader}).read()); raise SystemExit(7)")
    done = cli("run", "train.py", cwd=tmp_path, input="typed\n", pass_fds=[reader], code=7)
    os.close(reader)
    assert done.stdout.startswith("typed from a descriptor\n")


def test_a_job_killed_by_a_signal_exits_as_in_a_shell(tmp_path):
    cli("run", "--run-dir=run", "--", "sh", "-c", "kill -9 $$", cwd=tmp_path, code=137)
    assert [info["exit_code"] for info in infos(tmp_path / "run", "launches")] == [-9]


def test_signals_for_the_launcher_are_passed_on(tmp_path, signals):
    sent = [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
    with started("run", "train.py", cwd=tmp_path) as launcher:
        wait_until(signals.exists)
        for number in sent:
            launcher.send_signal(number)
            wait_until(lambda name=number.name: name in signals.read_text())
        launcher.send_signal(signal.SIGUSR2)
        assert launcher.wait() == 9
    assert signals.read_text().split() == [number.name for number in sent]


@pytest.mark.parametrize("group", ["same-group", "own-group"])
def test_a_signal_for_the_whole_group_arrives_once(tmp_path, signals, group):
    with started("run", "train.py", "--args", group, cwd=tmp_path) as launcher:
        wait_until(signals.exists)
        os.killpg(launcher.pid, signal.SIGTERM)
        wait_until(signals.read_text)
        launcher.send_signal(signal.SIGUSR2)
        assert launcher.wait() == 9
    assert signals.read_text().split() == ["SIGTERM"]


def test_ctrl_c_arrives_once(tmp_path, signals):
    terminal = in_terminal("run", "train.py", cwd=tmp_path)
    wait_until(signals.exists)
    terminal.sendintr()
    wait_until(signals.read_text)
    terminal.kill(signal.SIGUSR2)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 9
    assert signals.read_text().split() == ["SIGINT"]


def test_the_job_has_the_terminal_and_dies_of_ctrl_c_as_it_would_alone(tmp_path):
    script(
        tmp_path,
        """
        import os, time
        name = input("name? ")
        print("hello", name, all(map(os.isatty, range(3))), os.tcgetpgrp(0) == os.getpgrp())
        while True:
            time.sleep(0.05)
        """,
    )
    terminal = in_terminal("run", "train.py", cwd=tmp_path)
    terminal.expect_exact("name? ")
    terminal.sendline("Ada")
    terminal.expect_exact("hello Ada True True")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    terminal.wait()
    assert terminal.signalstatus == signal.SIGINT
    assert terminal.before.count("Traceback") == 1


def test_a_job_under_nohup_still_ignores_hangups(tmp_path):
    script(tmp_path, "import signal; print(signal.getsignal(signal.SIGHUP).name)")
    command = ["nohup", *TRACEML, "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.stdout.startswith("SIG_IGN\n")


def test_the_job_outlives_a_killed_launcher(tmp_path):
    job = "touch began; until [ -e go ]; do sleep 0.02; done; touch ended"
    with started("run", "--", "sh", "-c", job, cwd=tmp_path) as launcher:
        wait_until((tmp_path / "began").exists)
        launcher.kill()
        launcher.wait()
        (tmp_path / "go").touch()
        wait_until((tmp_path / "ended").exists)


def test_an_unwritable_run_directory_costs_one_warning(tmp_path):
    script(tmp_path, "print('ran'); raise SystemExit(6)")
    done = cli("run", "train.py", "--run-dir", "train.py/run", cwd=tmp_path, code=6)
    assert done.stdout == "ran\n"
    assert len(done.stderr.splitlines()) == 1
    assert "without recording" in done.stderr


def test_the_exit_code_survives_a_ruined_directory_and_closed_output(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    job = "rm -r run; touch run; exit 8"
    arguments = ("run", "--run-dir=run", "--", "sh", "-c", job)
    with started(*arguments, cwd=tmp_path, stdout=writer, stderr=writer) as launcher:
        assert launcher.wait() == 8
    os.close(writer)


@pytest.mark.parametrize("count", [1, 3])
def test_workers_get_what_a_process_group_needs(tmp_path, count):
    script(tmp_path, "import json, os; json.dump(dict(os.environ), open(os.environ['RANK'], 'w'))")
    cli("run", "train.py", "--nproc-per-node", count, "--disable-traceml", cwd=tmp_path)
    seen = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(count)]
    assert [own["LOCAL_RANK"] for own in seen] == [str(rank) for rank in range(count)]
    assert {(own["WORLD_SIZE"], own["MASTER_ADDR"]) for own in seen} == {(str(count), "127.0.0.1")}
    assert len({int(own["MASTER_PORT"]) for own in seen}) == 1


def test_the_first_worker_to_fail_ends_the_others_and_gives_its_code(tmp_path):
    script(
        tmp_path,
        """
        import os, signal, sys, time
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("told to end"))
            open("ready", "w").close()
        while os.environ["RANK"] == "0" or not os.path.exists("ready"):
            time.sleep(0.02)
        sys.exit(13)
        """,
    )
    done = cli("run", "train.py", "--nproc-per-node=2", cwd=tmp_path, code=13)
    assert "told to end" in done.stderr
