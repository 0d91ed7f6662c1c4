"""The interactive prompt of `traceml sql`."""

import contextlib
import sys

import duckdb

from traceml.analyzer import views
from traceml.analyzer.escaping import printable
from traceml.analyzer.report.query_results import WRITERS, aligned
from traceml.analyzer.run import execute
from traceml.analyzer.views.database import Database
from traceml.errors import TraceMLError

_HELP = """\
End a query with a semicolon.
  .views          list the views
  .columns VIEW   list a view's columns
  .quit           leave (or Ctrl-D)
"""


def prompt(database: Database, format: str) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() editing and history)

    def show(relation: duckdb.DuckDBPyRelation | None) -> None:
        if relation is not None:
            WRITERS[format](relation, sys.stdout)

    print(_HELP)
    query = ""
    while True:
        try:
            line = input("     ...> " if query else "traceml> ")
            if not query and line.strip() in (".quit", ".exit", ".q"):
                return
            if not query and line.strip().startswith("."):
                print(_answer(*line.split()))
                continue
            query = f"{query}\n{line}".lstrip()
            if query.rstrip().endswith(";"):
                complete, query = query, ""
                execute(database, complete, show)
        except TraceMLError as error:
            print(printable(str(error), newlines=True), file=sys.stderr)
        except KeyboardInterrupt:
            query = ""
            print()
        except EOFError:
            print()
            return


def _answer(command: str, *words: str) -> str:
    if command in (".views", ".tables"):
        rows = [(name, views.view(name).about.partition(". ")[0]) for name in views.NAMES]
        return aligned(("view", "holds"), rows)
    if command in (".columns", ".schema"):
        if len(words) != 1 or words[0] not in views.NAMES:
            return f"Name one of the views: {', '.join(views.NAMES)}"
        return aligned(("column", "meaning"), list(views.view(words[0]).columns.items()))
    return _HELP
