"""Whatever the folder does: one warning, training goes on, and lost rows are counted."""

import errno
import os
import resource
import signal
import threading
from pathlib import Path

import pytest

import traceml
from tests.writer.jobs import Loop, journals, ranks, run, table, train
from traceml.recorder import inbox
from traceml.recorder.samplers import system
from traceml.recorder.writer import rank_files


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "stderr"
    path.touch()
    return path


def the_warning(log):
    (line,) = log.read_text().splitlines()
    assert line.startswith("traceml: ")
    assert "Training goes on" in line
    return line


def limit_files_to(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def fill_the_disk(run_dir, steps_while_full, recovers):
    rank_files.JOURNAL_BYTES = 2**16
    loop = Loop(run_dir).steps(10)
    assert loop.flush()
    limit_files_to(journals(run_dir)[0].stat().st_size + 123)
    for _ in range(steps_while_full // 100):
        assert not loop.steps(100).flush()
    waiting = sum(len(journal.waiting) for journal in loop.writer._place.files._journals)
    assert waiting < 2 * rank_files.JOURNAL_BYTES
    if recovers:
        limit_files_to(resource.RLIM_INFINITY)
        assert loop.flush()
    loop.steps(10).close()


def test_a_disk_that_is_full_for_a_moment_loses_nothing(tmp_path, log):
    run(fill_the_disk, tmp_path / "run", 300, True, log=log)
    assert "File too large" in the_warning(log)
    assert table(tmp_path / "run", "steps")["step"].to_list() == list(range(320))
    assert ranks(tmp_path / "run")[0].dropped_rows == 0


@pytest.mark.parametrize("recovers", [True, False])
def test_rows_that_a_full_disk_costs_are_counted_and_reported(tmp_path, log, recovers):
    run(fill_the_disk, tmp_path / "run", 5000, recovers, log=log)
    the_warning(log)
    (info,) = ranks(tmp_path / "run")
    loaded = traceml.load(tmp_path / "run")
    kept = loaded.sql("select count(*) from steps where status = 'ok'").item()
    assert (info.state, info.step_rows) == ("completed", kept)
    assert 10 <= kept < 2000
    assert info.dropped_rows >= 5020 - kept
    assert "dropped" in str(loaded.summary())


def end_with_no_room_for_a_new_file(run_dir):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    loop = Loop(run_dir).steps(10)
    loop.flush()
    os.pwrite = os.fsync = Path.write_text = refuse
    loop.steps(7).close()


def test_a_rank_can_say_how_it_ended_on_a_disk_with_no_room(tmp_path, log):
    run(end_with_no_room_for_a_new_file, tmp_path / "run", log=log)
    assert "No space left" in the_warning(log)
    (info,) = ranks(tmp_path / "run")
    assert (info.state, info.step_rows) == ("completed", 10)
    assert info.dropped_rows >= 7


def train_on_a_read_only_disk(run_dir):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    os.mkdir = refuse  # permissions would not stop root
    train(run_dir)


def test_a_read_only_folder_costs_one_warning(tmp_path, log):
    run(train_on_a_read_only_disk, tmp_path / "run", log=log)
    assert f"{tmp_path / 'run'} (Read-only file system)" in the_warning(log)


@pytest.mark.parametrize("name", ["stderr/run", "s3://bucket/run"])
def test_a_run_directory_that_cannot_be_a_folder_costs_one_warning(tmp_path, log, name):
    run(train, name, cwd=tmp_path, log=log)
    assert name in the_warning(log)
    assert list(tmp_path.iterdir()) == [log]


def train_on_a_hung_disk(run_dir, recovers):
    inbox.MOST_ROWS = 5000
    hung, released, write = threading.Event(), threading.Event(), os.pwrite

    def hang(*arguments):
        hung.set()
        released.wait()
        return write(*arguments)

    loop = Loop(run_dir).steps(10)
    loop.flush()
    os.pwrite = hang
    hung.wait()
    loop.steps(20_000)
    assert len(loop.writer.rows["steps"]) == 5000
    assert not loop.writer.flush(timeout=0.05)
    if recovers:
        released.set()
        loop.close()
    else:
        loop.writer.close(timeout=0.05)


@pytest.mark.parametrize("recovers", [True, False])
def test_a_hung_folder_blocks_neither_steps_nor_the_exit(tmp_path, log, recovers):
    run(train_on_a_hung_disk, tmp_path / "run", recovers, log=log)
    assert "does not answer" in the_warning(log)
    if recovers:
        (info,) = ranks(tmp_path / "run")
        assert (info.step_rows, info.dropped_rows) == (5010, 15_000)


def train_with_bugs_of_ours(run_dir):
    system.System.sample = system.System.rss_bytes = Loop.position = lambda *arguments: 1 / 0
    train(run_dir, 30)


def test_a_bug_in_a_sampler_costs_one_warning_and_no_step(tmp_path, log, swallowed):
    run(train_with_bugs_of_ours, tmp_path / "run", log=log)
    assert "ZeroDivisionError" in the_warning(log)
    assert len(table(tmp_path / "run", "steps")) == 30
    assert "ZeroDivisionError" in ranks(tmp_path / "run")[0].notes[0]
    assert "ZeroDivisionError" in swallowed()
