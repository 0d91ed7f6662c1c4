"""What DuckDB needs to read a table: a connection of bounded memory, and text in UTF-8."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from traceml.errors import TraceMLError

# DuckDB spills to disk beyond this, which leaves an import's other work room under 1 GB.
_MEMORY_LIMIT = "400MB"


def literal(text: str) -> str:
    return str(duckdb.ConstantExpression(text))


@contextmanager
def connected(source: Path, text: Iterable[str] = ()) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection whose variable `copy` names a temporary file of `text`, with so many `lines`."""
    with tempfile.TemporaryDirectory(prefix="traceml-") as folder:
        copy = Path(folder, "copy")
        try:
            with copy.open("w", encoding="utf-8", newline="") as file:
                lines = 1
                for block in text:
                    lines += block.count("\n")
                    file.write(block)
            settings = {"memory_limit": _MEMORY_LIMIT, "temp_directory": folder}
            with duckdb.connect(config={**settings}) as connection:
                connection.execute("pragma disable_progress_bar")
                connection.execute(f"set variable copy = {literal(str(copy))}")
                connection.execute(f"set variable lines = {lines}")
                yield connection
        except (duckdb.Error, OSError) as error:
            # The later lines suggest options of DuckDB's, which the user cannot set.
            told = str(error).replace(f' in file "{copy}"', "").splitlines()
            cause = " ".join(line[:200] for line in told[:3] if "Original Line" not in line)
            raise TraceMLError(f"Cannot read {source}. {cause}") from error
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's report of Ctrl-C
                raise KeyboardInterrupt from None
            raise
