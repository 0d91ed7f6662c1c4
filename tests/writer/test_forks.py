"""The job can fork, or close its descriptors, at any moment of our threads' work."""

import os
import signal
import sys
import tempfile
import threading
import time

import pytest

from tests.writer.jobs import DEADLINE_S, Loop, run, table, until
from traceml.recorder import interlock
from traceml.recorder.samplers import nvml


def fork(work):
    if (child := os.fork()) == 0:
        code = 1
        try:
            signal.alarm(DEADLINE_S // 4)
            work()
            code = 0
        finally:
            os._exit(code)
    return child


def succeeded(child):
    return os.waitpid(child, 0)[1] == 0


def fork_inside(library, run_dir):
    """Our thread takes a library's lock and lingers, so that the fork is sure to meet it there."""
    owner, name = {
        "nvml": (nvml.Gpu, "find"),
        "tempfile": (tempfile, "NamedTemporaryFile"),
    }[library]
    call, lock, inside = getattr(owner, name), threading.Lock(), threading.Event()

    def lingering(*arguments, **options):
        with lock:
            if not inside.is_set():
                inside.set()
                time.sleep(0.5)
            return call(*arguments, **options)

    setattr(owner, name, lingering)
    interlock.MOST_WAIT_S = DEADLINE_S
    (run_dir / ".git").mkdir()
    sys.modules["__main__"].__file__ = str(run_dir / "train.py")
    loop = Loop(run_dir)
    loop.writer.use_gpu("GPU-0")
    until(lambda: loop.steps(20) and inside.is_set())
    assert succeeded(fork(lock.acquire))
    loop.close()


@pytest.mark.parametrize("library", ["nvml", "tempfile"])
def test_a_child_inherits_no_lock_from_our_thread(tmp_path, library):
    run(fork_inside, library, tmp_path)


def get_stuck():
    stuck, freed = threading.Event(), threading.Event()

    def work():
        with interlock.held_off():
            stuck.set()
            freed.wait()

    interlock.install()
    threading.Thread(target=work, daemon=True).start()
    stuck.wait()


def fork_while_stuck():
    get_stuck()
    interlock.MOST_WAIT_S = 0.05
    assert succeeded(fork(lambda: None))
    interlock.MOST_WAIT_S = 2 * DEADLINE_S
    assert succeeded(fork(lambda: None))


def test_a_thread_that_is_stuck_holds_up_only_one_fork():
    run(fork_while_stuck)


def fork_until_preempted():
    get_stuck()
    interlock.MOST_WAIT_S = 2 * DEADLINE_S
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with pytest.raises(SystemExit, match="143"):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        fork(lambda: None)


def test_what_a_signal_handler_raises_while_a_fork_waits_reaches_the_job():
    run(fork_until_preempted)


def close_descriptors_while_we_write(run_dir, how):
    """Our thread lingers just after it has opened its journal, and the job takes that number."""
    real_open, numbers = os.open, []
    opened, reopened = threading.Event(), threading.Event()

    def lingering(path, *arguments, **options):
        descriptor = real_open(path, *arguments, **options)
        if str(path).endswith(".journal") and not opened.is_set():
            numbers.append(descriptor)
            opened.set()
            reopened.wait(0.5 if how == "closerange" else DEADLINE_S)
        return descriptor

    interlock.MOST_WAIT_S = DEADLINE_S
    loop = Loop(run_dir).steps(3)
    assert loop.flush()
    os.open = lingering
    opened.wait()
    log = real_open(run_dir / "log", os.O_WRONLY | os.O_CREAT)
    if how == "closerange":
        os.closerange(numbers[0], numbers[0] + 1)
    else:
        log = os.dup2(log, numbers[0])  # closes it, and takes its number
    reopened.set()
    loop.steps(3).flush()
    loop.close()
    os.write(log, b"the job's own")


@pytest.mark.parametrize("how", ["closerange", "close"])
def test_a_descriptor_that_the_job_closes_under_us_costs_it_nothing(tmp_path, how):
    stderr = tmp_path / "stderr"
    run(close_descriptors_while_we_write, tmp_path, how, log=stderr)
    assert (tmp_path / "log").read_bytes() == b"the job's own"
    assert table(tmp_path, "steps")["step"].to_list() == list(range(6))
    assert ("traceml:" in stderr.read_text()) == (how == "close")
