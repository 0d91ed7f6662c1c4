"""Writes Parquet segments."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from traceml.format.integrity import CHECKSUM_KEY, VERSION_KEY, checksum
from traceml.format.layout import aside
from traceml.format.schema import FORMAT_VERSION, TABLES

# Small enough to bound a writer's memory and to let a range of steps skip the rest of a file.
ROW_GROUP_ROWS = 65_536


@cache
def arrow_schema(table: str) -> pa.Schema:
    return pa.schema([(name, pa.type_for_alias(kind)) for name, kind in TABLES[table].items()])


def conform(table: str, rows: pa.Table) -> pa.Table:
    """`rows` with the table's columns and types. Columns that it lacks are NULL."""
    schema = arrow_schema(table)
    given = dict(zip(rows.column_names, rows.columns, strict=True))
    if unknown := given.keys() - set(schema.names):
        raise ValueError(f"{table} has no column {sorted(unknown)}")
    columns = [
        given[field.name] if field.name in given else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def write_segment(path: Path, table: str, chunks: Iterable[pa.Table]) -> None:
    """Write `chunks` to `path`, which appears whole or not at all."""
    kinds = TABLES[table]
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = aside(path)
    try:
        with temporary.open("w+b") as file:
            with pq.ParquetWriter(
                file,
                arrow_schema(table),
                compression="zstd",
                use_dictionary=[name for name, kind in kinds.items() if kind == "string"],
                column_encoding={
                    name: "DELTA_BINARY_PACKED" for name, kind in kinds.items() if "int" in kind
                },
                # These let a reader skip ranges of steps, and columns that never vary.
                write_statistics=table == "steps" or ["attempt", "rank", "step"],
                store_schema=False,
            ) as writer:
                for chunk in chunks:
                    writer.write_table(conform(table, chunk), ROW_GROUP_ROWS)
                # This reads what was written, and leaves the position at its end for the footer.
                crc = checksum(file, file.tell())
                writer.add_key_value_metadata({VERSION_KEY: str(FORMAT_VERSION), CHECKSUM_KEY: crc})
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
