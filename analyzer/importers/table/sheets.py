"""Reads the files that step tables come in, as chunks of cells that are not interpreted yet."""

import csv
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from traceml.analyzer.formatting import plural
from traceml.analyzer.importers.files import Kind, encoding_of, head_bytes, kind_of, unpacked
from traceml.analyzer.importers.table.columns import MICROSECONDS, Names, normal, not_a_table
from traceml.errors import TraceMLError

ROW = "\0row"  # the column of line or row numbers; no header is spelled like it
MAX_LINE_CHARACTERS = 2**20
# A chunk is held in memory several times over, text as Python objects.
TEXT_CHUNK_ROWS = 100_000
PARQUET_CHUNK_ROWS = 2**19
_TITLE_LINES = 200  # searched for the header, which a log's preamble may precede
_DELIMITERS = ",;\t| "
_COMMENT_MARKS = ("#", "//", "```")


@dataclass(frozen=True)
class Sheet:
    path: Path
    headers: Sequence[str]  # all of the file's
    cells: pl.DataFrame  # ROW, and the columns that may be needed
    fraction_read: float
    delimiter: str | None = None
    row_word: str = "line"

    def place(self, row: int) -> str:
        return f"{self.path}, {self.row_word} {row}"


def read_sheets(path: Path, names: Names) -> Iterator[Sheet]:
    readers = {Kind.PARQUET: _parquet, Kind.JSON_LINES: _json_lines, Kind.DELIMITED: _delimited}
    return readers[kind_of(path)](path, names)


def _wanted(path: Path, names: Names, headers: Sequence[str]) -> list[str]:
    wanted = names.wanted(headers)
    if twice := [header for header in wanted if wanted.count(header) > 1]:
        raise TraceMLError(f"{path} has two columns called {twice[0]!r}. Remove or rename one.")
    return wanted


def _lines(path: Path, stream: io.RawIOBase) -> Iterator[str]:
    encoding = encoding_of(head_bytes(path))
    with io.TextIOWrapper(io.BufferedReader(stream), encoding, errors="replace") as text:
        number = 0
        while line := text.readline(MAX_LINE_CHARACTERS):
            number += 1
            if len(line) == MAX_LINE_CHARACTERS:
                raise TraceMLError(
                    f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters long, which "
                    "is the limit. A step table has one step on each line."
                )
            # Files that were joined with `cat` have byte-order marks inside; DOS ends with ^Z.
            yield line.strip("\ufeff\x1a")


def _text_cells(wanted: Sequence[str], rows: Sequence[Sequence[Any]]) -> pl.DataFrame:
    schema = {ROW: pl.Int64} | dict.fromkeys(wanted, pl.String)
    return pl.DataFrame(dict(zip(schema, zip(*rows, strict=True), strict=True)), schema=schema)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _find_header(path: Path, names: Names, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's index, delimiter and cells."""
    splits = [
        (index, delimiter, _split(line, delimiter))
        for index, line in enumerate(lines)
        if any(map(str.isalpha, line))
        for delimiter in _DELIMITERS
        if delimiter in line
    ]
    headers = [split for split in splits if any(map(names.is_step, split[2]))]
    # Any title or comment that mentions a step would pass for a header split at spaces.
    headers = [split for split in headers if split[1] != " "] or headers
    if headers:
        # The first that names a second column, since a title may be the one word "Step".
        return max(headers, key=lambda split: len(names.wanted(split[2])) > 1)
    widest = max((cells for _, by, cells in splits if by != " "), key=len, default=[])
    if widest and not any("\ufffd" in line or "\0" in line for line in lines):
        names.resolve(path, widest)  # says what is missing
    if len(lines) > 1 and names.is_step(lines[0]):
        raise not_a_table(path, ["wall_ms"], [lines[0].strip()])
    raise TraceMLError(
        f"{path} is neither a profiler trace nor a step table: none of its first {_TITLE_LINES} "
        "lines is a header with the columns step and wall_ms."
    )


def _delimited(path: Path, names: Names) -> Iterator[Sheet]:
    with unpacked(path) as stream:
        lines = _lines(path, stream)
        first = list(itertools.islice(lines, _TITLE_LINES))
        index, delimiter, headers = _find_header(path, names, first)
        wanted = _wanted(path, names, headers)
        body = itertools.chain(first[index + 1 :], lines)
        step = next(header for header in wanted if names.is_step(header))
        done = index + 1
        while block := list(itertools.islice(body, TEXT_CHUNK_ROWS)):
            if (cells := _plain_cells(block, delimiter, headers, wanted, step)) is None:
                break
            cells = cells.with_row_index(ROW, done + 1)
            done += len(block)
            yield Sheet(path, headers, cells, stream.fraction_read, delimiter)
        rest = itertools.chain(block, body)
        rows = _records(path, rest, done, delimiter, headers, wanted, step)
        while chunk := list(itertools.islice(rows, TEXT_CHUNK_ROWS)):
            yield Sheet(path, headers, _text_cells(wanted, chunk), stream.fraction_read, delimiter)


def _plain_cells(
    block: list[str], delimiter: str, headers: list[str], wanted: Sequence[str], step: str
) -> pl.DataFrame | None:
    """A quick way to the cells of lines that are all whole rows without quotes; or else None."""
    lines = pl.Series(block).str.strip_suffix("\n")
    whole = lines.str.count_matches(delimiter, literal=True) == len(headers) - 1
    odd = lines.str.contains_any(['"', *_COMMENT_MARKS])
    if delimiter == " " or not headers[-1] or not whole.all() or odd.any():
        return None
    fields = lines.str.split_exact(delimiter, len(headers) - 1).struct
    cells = pl.DataFrame({header: fields[headers.index(header)] for header in wanted})
    return cells if cells[step].str.contains("^ *[0-9]").all() else None


def _records(
    path: Path,
    lines: Iterator[str],
    offset: int,
    delimiter: str,
    headers: list[str],
    wanted: Sequence[str],
    step_header: str,
) -> Iterator[list[Any]]:
    """The line number and wanted cells of each row, less blanks, comments and repeated headers."""
    positions = [headers.index(header) for header in wanted]
    step = headers.index(step_header)
    needed = max(positions) + 1
    width = max(at for at, header in enumerate(headers) if header) + 1
    spelled = [normal(header) for header in headers[:width]]

    def is_comment(line: str) -> bool:
        """A row may start with a mark too, as a spreadsheet's #DIV/0! does."""
        return line.startswith(_COMMENT_MARKS) and (
            line.startswith(("# ", "// ")) or line.count(delimiter) < width - 1
        )

    uncommented = ("\n" if is_comment(line) else line for line in lines)
    reader = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True)

    def wrong(line: int, problem: str) -> TraceMLError:
        return TraceMLError(f"{path}, line {line}: {problem}")

    ended = offset
    try:
        for cells in reader:
            number, ended = ended + 1, offset + reader.line_num
            if len(cells) != width or not cells[step][:1].isdigit():
                words = [normal(cell) for cell in cells[:width]]
                extra = "".join(cells[width:]).strip()
                if not extra and (words == spelled or _is_decoration(words, spelled)):
                    continue
                count = f"{plural(len(cells), 'value')}, where the header has {width}."
                # In a row that stops at its last needed cell, that cell may be cut short too.
                if len(cells) < min(width, needed + 1):
                    raise wrong(number, f"{count} Complete the row, or delete it.")
                if extra:
                    raise wrong(number, f'{count} Quote values that hold the separator: "1,5".')
            # An unclosed quote in the last column would swallow the rows below it in silence.
            if ended > number and "".join(cells).count(delimiter) >= width - 1:
                raise wrong(number, "a quote runs on into the next rows. Close it.")
            yield [number, *[cells[at] for at in positions]]
    except csv.Error as error:
        raise wrong(ended + 1, f"{error}. Check its quotes.") from error


def _is_decoration(words: Sequence[str], headers: Sequence[str]) -> bool:
    """Whether a row is blank, is a rule such as ----, or repeats the units of the headers."""
    return all(
        not word or (word in MICROSECONDS and header.endswith(f"_{word}"))
        for word, header in zip(words, headers, strict=False)
    )


def _json_lines(path: Path, names: Names) -> Iterator[Sheet]:
    headers: dict[str, None] = {}
    with unpacked(path) as stream:
        lines = (
            (n, line)
            for n, line in enumerate(_lines(path, stream), 1)
            if line.strip() and not line.startswith(_COMMENT_MARKS)
        )
        while True:
            rows = []
            for number, line in itertools.islice(lines, TEXT_CHUNK_ROWS):
                rows.append((number, record := _json_object(path, number, line)))
                headers.update(dict.fromkeys(record))
            if not rows:
                return
            wanted = _wanted(path, names, list(headers))
            cells = [[n, *(_as_text(record.get(h)) for h in wanted)] for n, record in rows]
            yield Sheet(path, list(headers), _text_cells(wanted, cells), stream.fraction_read)


def _json_object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        # Unlike msgspec, this reads the NaN that Python's own loggers write.
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = (
            error.msg
            if isinstance(error, json.JSONDecodeError)
            else "past a limit of size or nesting"
        )
        raise TraceMLError(
            f"{path}, line {number}: not valid JSON ({why}). Each line must be one whole object."
        ) from error
    if not isinstance(record, dict):
        raise TraceMLError(f"{path}, line {number}: not a JSON object, as each line must be.")
    return record


def _as_text(value: object) -> str | None:
    return None if value is None else str(value).encode(errors="replace").decode()


def _parquet(path: Path, names: Names) -> Iterator[Sheet]:
    # Unlike Polars, pyarrow reads part of a row group, so memory is bounded for any writer.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with (
            path.open("rb") as raw,
            pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file,
        ):
            headers = file.schema_arrow.names
            wanted = _wanted(path, names, headers)
            if not names.is_long(headers):
                names.resolve(path, headers)
            done = 0
            for batch in file.iter_batches(PARQUET_CHUNK_ROWS, columns=wanted, use_threads=False):
                batch.validate(full=True)
                cells = pl.DataFrame(batch).with_row_index(ROW, done + 1)
                done += len(cells)
                yield Sheet(path, headers, cells, done / file.metadata.num_rows, row_word="row")
        pa.default_memory_pool().release_unused()  # an analysis may follow in this process
    except (pa.ArrowException, OSError, UnicodeError, pl.exceptions.PolarsError) as error:
        raise TraceMLError(
            f"{path} is not a readable Parquet file; it may be truncated or damaged: {error}"
        ) from error
