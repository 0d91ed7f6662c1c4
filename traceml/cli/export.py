"""`traceml export`"""

import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from traceml.cli.output import Steps, replacing, say_omissions


class ExportFormat(StrEnum):
    perfetto = "perfetto"


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run directory, or anything that import reads.")
    ],
    format: Annotated[
        ExportFormat, typer.Option(help="Trace Event JSON, which Perfetto opens.")
    ] = ExportFormat.perfetto,
    outputs: Annotated[
        list[Path] | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Write to FILE, compressed if it ends in .gz."
        ),
    ] = None,
    steps: Steps = None,
) -> None:
    """Export a timeline with a track per rank, for ui.perfetto.dev.

    \b
    Example:
      traceml export sample_traces/input_bound --format perfetto --steps 10:30 -o timeline.json
    """
    import gzip

    from traceml.analyzer.progress import progress
    from traceml.analyzer.report.charts.timeline import timeline
    from traceml.analyzer.report.perfetto import perfetto_json
    from traceml.analyzer.run import Run, open_database

    database = open_database([run], steps)
    say_omissions(database)
    with progress("Laying out the steps"):
        laid_out = timeline(Run(database, warned=True).sql)
    for path in outputs or ():
        with (
            replacing(path) as temporary,
            progress("Writing the timeline"),
            temporary.open("wb") as file,
            gzip.GzipFile("", "wb", 6, file) if path.suffix == ".gz" else nullcontext(file) as out,
        ):
            out.writelines(perfetto_json(laid_out))
    if not outputs:
        sys.stdout.buffer.writelines(perfetto_json(laid_out))
    for note in laid_out.notes:
        print(note, file=sys.stderr)
