"""Results that wait in DuckDB, so that queries can run while Polars is still being imported."""

from typing import Any

import duckdb


class Held:
    """A query's result, in a temporary table that lasts as long as the connection.

    The query finishes at once: an error in a streamed result would reach us as Polars' own.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, name: str, query: str) -> None:
        connection.execute(f"create temporary table {name} as {query}")
        self._connection, self._name = connection, name

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        """Polars reads this without pyarrow, which is slow to import."""
        return self._connection.table(self._name).__arrow_c_stream__()

    def __reduce__(self) -> Any:
        """Sent from a Ray task, it arrives as the frame that Polars would make of it."""
        import polars as pl

        return pl.DataFrame, (pl.DataFrame(self),)


def together(
    connection: duckdb.DuckDBPyConnection, rows: str, queries: dict[str, str], *, large: bool
) -> dict[str, Held]:
    """The results of queries over `recorded`, which stands for `rows` and is read once.

    A small run is read into memory. For a large one the queries first make their tables from no
    rows; one statement then fills them all, and DuckDB hands each batch of rows to each in turn.
    Each query must reach a GROUP BY through filters and plain expressions alone: after an `unnest`
    or a volatile function, DuckDB would store all the rows first.
    """
    Held(connection, "recorded", f"{rows} limit 0" if large else rows)
    results = {name: Held(connection, name, query) for name, query in queries.items()}
    if large:
        fills = (f"fill_{name} as (insert into {name} {query})" for name, query in queries.items())
        connection.execute(f"with recorded as materialized ({rows}), {', '.join(fills)} select 1")
    return results
