"""`traceml seal`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from traceml.errors import TraceMLError


def seal(run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]) -> None:
    """Turn the journals of a killed run into plain Parquet.

    Other tools then see all of its rows. TraceML itself reads a run either way. A rank that is
    still running is left alone, and the exit code is then 2.

    \b
    Example:
      traceml seal sample_traces/healthy
    """
    from traceml.format.layout import JOURNAL_DIR, RANKS_DIR
    from traceml.format.liveness import REMOTE_SILENCE_S
    from traceml.format.seal import seal_run

    if "://" in run:
        raise TraceMLError(f"Cannot seal {run} in place. Copy it to a local folder and seal that.")
    path = Path(run)
    try:
        if not ((path / RANKS_DIR).is_dir() or (path / JOURNAL_DIR).is_dir()):
            raise TraceMLError(f"{run} is not a run directory: it has no {RANKS_DIR}/ folder.")
        sealed = seal_run(path)
    except OSError as error:
        raise TraceMLError(
            f"Cannot seal {run}: {error}. Nothing is lost, and `traceml analyze` reads it as it is."
        ) from error
    for journal in sealed.damaged:
        print(f"traceml: skipped the damaged parts of a journal; kept {journal}", file=sys.stderr)
    if count := len(sealed.ranks):
        print(f"Sealed {count} {'rank' if count == 1 else 'ranks'} of {run}.")
    if sealed.live:
        first, *others = sealed.live
        more = f", as do {len(others)} more" if others else ""
        raise TraceMLError(
            f"Rank {first.rank} of attempt {first.attempt} (process {first.pid} on {first.host}) "
            f"seems to be running still{more}, so its journal was left alone. Seal again once the "
            "job has ended. A rank on another host counts as running until it has been silent for "
            f"{REMOTE_SILENCE_S:.0f} s."
        )
    if not count:
        print(f"{run} is sealed already.")
