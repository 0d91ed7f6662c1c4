"""Finds a step that a table has twice, in linear time and bounded memory, whatever its order."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from traceml.analyzer.importers.table.sheets import ROW, Sheet
from traceml.errors import TraceMLError

KEY = ("attempt", "rank", "step")
# How many hashes of keys are sorted in memory at once, at 8 bytes each.
KEYS_AT_ONCE = 8_000_000
# How many suspects are looked for in one reading of the source.
_SUSPECTS_AT_ONCE = 10_000

_PLACE = pl.col("attempt").cast(pl.Int64) * 2**32 + pl.col("rank")
HASH = (_PLACE.hash() ^ pl.col("step").cast(pl.UInt64)).hash()

Chunks = Iterable[tuple[Sheet, pl.DataFrame]]


def refuse_duplicates(
    keys: Iterable[pl.DataFrame], count: int, scratch: Path, source: Callable[[], Chunks]
) -> None:
    """Raise if two of the `count` keys are equal. `source` reads the table again, to name them."""
    for suspects in _repeated_hashes(keys, count, scratch):
        seen: dict[tuple[int, ...], str] = {}
        for sheet, rows in source():
            found = rows.filter(HASH.is_in(suspects.implode())).select(ROW, *KEY)
            for row, attempt, rank, step in found.iter_rows():
                if earlier := seen.get((attempt, rank, step)):
                    raise TraceMLError(
                        f"{sheet.place(row)}: a duplicate of step {step} of rank {rank}, which is "
                        f"also at {earlier}. Delete one, or tell them apart with a column called "
                        "rank or, after a restart, attempt. Repeats of a job are separate runs."
                    )
                seen[attempt, rank, step] = sheet.place(row)


def _repeated_hashes(
    keys: Iterable[pl.DataFrame], count: int, scratch: Path
) -> Iterator[pl.Series]:
    """Deal the hashes into files by their value, so that each file can be sorted on its own."""
    import numpy as np

    shares = -(-count // KEYS_AT_ONCE)
    edges = np.array([2**64 * share // shares for share in range(1, shares)], np.uint64)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(shares)]
        for part in keys:
            hashes = np.sort(part.select(HASH).to_series().to_numpy())
            for file, piece in zip(
                files, np.split(hashes, hashes.searchsorted(edges)), strict=True
            ):
                file.write(piece.data)
        for file in files:
            file.seek(0)
            hashes = np.sort(np.frombuffer(file.read(), np.uint64))
            repeated = hashes[1:][hashes[1:] == hashes[:-1]]
            for first in range(0, len(repeated), _SUSPECTS_AT_ONCE):
                yield pl.Series(repeated[first : first + _SUSPECTS_AT_ONCE])
