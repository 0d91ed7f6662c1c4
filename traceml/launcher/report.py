"""The end of a launch: seal what it left, write the summary files and print the card.

Run as `python -m traceml.launcher.report RUN_DIR LAUNCH_ID`.
"""

import json
import signal
import sys
from pathlib import Path

from traceml.analyzer.analysis import Analysis, analyze
from traceml.analyzer.render.plain import printable
from traceml.analyzer.render.report import render
from traceml.analyzer.render.terminal import wants_colour
from traceml.errors import TraceMLError
from traceml.trace.layout import (
    JOURNAL_DIR,
    LAUNCHES_DIR,
    RANKS_DIR,
    SUMMARY_JSON,
    SUMMARY_TEXT,
    write_text,
)

_NOTHING_RECORDED = (
    "no process of this job {did}, so nothing was recorded. If one should have, check that its "
    "Python has TraceML installed, keeps PYTHONPATH and runs without -E, -I or -S."
)
# Each pass after the first means that yet another launcher ended during the last one.
_MOST_PASSES = 5


def report(run_dir: Path, launch: str) -> None:
    launches = _launch_of_each_rank(run_dir)
    if launch not in launches:
        exit_code = json.loads((run_dir / LAUNCHES_DIR / f"{launch}.json").read_text())["exit_code"]
        if exit_code == 0:
            _warn(_NOTHING_RECORDED.format(did="trained with PyTorch"))
        else:
            _warn("the job ended before it began to train.")
        if launches:
            return  # The card would describe an earlier attempt.
    _seal(run_dir, launch)
    analysis = _write_summary(run_dir)
    if launch in launches:
        sys.stdout.write("\n" + render(analysis, "text", wants_colour(sys.stdout)))


def _launch_of_each_rank(run_dir: Path) -> list[str | None]:
    launches = []
    for path in (run_dir / RANKS_DIR).glob("*.json"):
        try:
            launches.append(json.loads(path.read_bytes()).get("launch"))
        except (OSError, ValueError):
            launches.append(None)
    return launches


def _seal(run_dir: Path, launch: str) -> None:
    from traceml.trace.seal import seal_run

    try:
        seal_run(run_dir, launch=launch)
    except (OSError, TraceMLError) as error:
        _warn(f"could not seal {run_dir / JOURNAL_DIR} ({error}). It can still be analyzed.")


def _write_summary(run_dir: Path) -> Analysis:
    """Write again if another launcher ended meanwhile, or we might replace its fuller summary."""
    for _ in range(_MOST_PASSES):
        before = _launch_files(run_dir)
        analysis = analyze(run_dir)
        try:
            write_text(run_dir / SUMMARY_JSON, render(analysis, "json"))
            write_text(run_dir / SUMMARY_TEXT, render(analysis, "text"))
        except OSError as error:
            _warn(f"could not write the summary to {run_dir}: {error.strerror}.")
            break
        if _launch_files(run_dir) == before:
            break
    return analysis


def _launch_files(run_dir: Path) -> set[bytes]:
    return {path.read_bytes() for path in (run_dir / LAUNCHES_DIR).glob("*.json")}


def _warn(message: str) -> None:
    print(f"traceml: {printable(message, newlines=True)}", file=sys.stderr)


if __name__ == "__main__":
    # Ctrl-C, or a reader that has left, ends the report without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        report(Path(sys.argv[1]), sys.argv[2])
    except TraceMLError as error:
        _warn(str(error))
