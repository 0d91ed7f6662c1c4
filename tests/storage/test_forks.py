"""A child that is forked at any moment can use every library that the writer's thread uses."""

import os
import signal
import sys
import tempfile
import threading
import time

import pytest

from tests.storage.jobs import DEADLINE_S, Loop, run, until
from traceml.format import segments
from traceml.recorder import forks, nvml, rank_files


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
        "arrow": (segments, "conform"),
        "nvml": (nvml.Gpu, "find"),
        "tempfile": (tempfile, "TemporaryFile"),
    }[library]
    call, lock, inside = getattr(owner, name), threading.Lock(), threading.Event()

    def lingering(*arguments, **options):
        with lock:
            if not inside.is_set():
                inside.set()
                time.sleep(0.5)
            return call(*arguments, **options)

    setattr(owner, name, lingering)
    forks.MOST_WAIT_S, rank_files.JOURNAL_BYTES = DEADLINE_S, 2000
    (run_dir / ".git").mkdir()
    sys.modules["__main__"].__file__ = str(run_dir / "train.py")
    loop = Loop(run_dir)
    loop.writer.use_gpu("GPU-0")
    until(lambda: loop.steps(20) and inside.is_set())
    assert succeeded(fork(lock.acquire))
    loop.close()


@pytest.mark.parametrize("library", ["arrow", "nvml", "tempfile"])
def test_a_child_inherits_no_lock_from_our_thread(tmp_path, library):
    run(fork_inside, library, tmp_path)


def get_stuck():
    stuck, freed = threading.Event(), threading.Event()

    def work():
        with forks.held_off():
            stuck.set()
            freed.wait()

    forks.install()
    threading.Thread(target=work, daemon=True).start()
    stuck.wait()


def fork_while_stuck():
    get_stuck()
    forks.MOST_WAIT_S = 0.05
    assert succeeded(fork(lambda: None))
    forks.MOST_WAIT_S = 2 * DEADLINE_S
    assert succeeded(fork(lambda: None))


def test_a_thread_that_is_stuck_holds_up_only_one_fork():
    run(fork_while_stuck)


def fork_until_preempted():
    get_stuck()
    forks.MOST_WAIT_S = 2 * DEADLINE_S
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with pytest.raises(SystemExit, match="143"):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        fork(lambda: None)


def test_what_a_signal_handler_raises_while_a_fork_waits_reaches_the_job():
    run(fork_until_preempted)


def fork_during_fsync(run_dir):
    syncing, forked, fsync = threading.Event(), threading.Event(), os.fsync

    def slow_fsync(descriptor):
        if ".parquet" in os.readlink(f"/proc/self/fd/{descriptor}"):
            syncing.set()
            forked.wait()
        fsync(descriptor)

    os.fsync = slow_fsync
    forks.MOST_WAIT_S, rank_files.JOURNAL_BYTES = 2 * DEADLINE_S, 2000
    loop = Loop(run_dir)
    until(lambda: loop.steps(20) and syncing.is_set())
    assert succeeded(fork(lambda: None))
    forked.set()
    loop.close()


def test_a_fork_does_not_wait_for_the_disk(tmp_path):
    run(fork_during_fsync, tmp_path)
