"""The `traceml` command. Each command imports its work when it runs, which keeps `--help` fast."""

import gc
import io
import os
import sys
from typing import Annotated

import typer

import traceml
from traceml.cli import analyze, dashboard, diff, export, importing, run, seal, sql
from traceml.cli.output import ReportFormat
from traceml.errors import TraceMLError

_OBJECTS_PER_COLLECTION = 200_000
_FORMATS = ReportFormat.__members__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run", cls=run.JobCommand)(run.run)
app.command("watch", cls=run.JobCommand)(run.watch)
app.command("deep", cls=run.JobCommand)(run.deep)
app.command("analyze")(analyze.analyze)
app.command("sql")(sql.sql)
app.command("diff")(diff.diff)
app.command("compare", short_help="Another name for diff.")(diff.diff)
app.command("import")(importing.import_)
app.command("export")(export.export)
app.command("dashboard")(dashboard.dashboard)
app.command("seal")(seal.seal)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(traceml.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find out why PyTorch training is slow.

    \b
    Example:
      traceml run train.py
    """


def _dispatch(words: list[str]) -> None:
    """The usual `analyze` goes past Typer, whose parsing imports Pydantic: a sixth of its time."""
    match words:
        case ["analyze", path] if not path.startswith("-"):
            analyze.analyze(path)
        case ["analyze", path, "--format", name] if not path.startswith("-") and name in _FORMATS:
            analyze.analyze(path, _FORMATS[name])
        case _:
            app(words, prog_name="traceml")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may be in any script
    # Imports make most of this process's objects, and no garbage. Searching them for cycles, again
    # and again and once more at exit, would take a quarter of a small analysis.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except TraceMLError as error:
        from traceml.analyzer.escaping import printable

        print(f"traceml: {printable(str(error), newlines=True)}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        gc.freeze()
