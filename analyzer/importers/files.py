"""Finds the files to import, tells what they are, and opens them within limits."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

from traceml.analyzer.formatting import size
from traceml.errors import TraceMLError

# Real traces reach a few gigabytes, and gzip packs them 10 to 30 times.
MAX_FILE_BYTES = 64 * 2**30
MAX_PACKING_RATIO = 250
# Small files may pack as well as they like.
_RATIO_FROM_BYTES = 64 * 2**20
_HEAD_BYTES = 65_536

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".pq")
_TRACE_KEY = re.compile(r'"(traceEvents|schemaVersion|deviceProperties|distributedInfo|ph)"\s*:')
_RANK = re.compile(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,9})\b')
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?(\d{1,5})(?!\d)", re.IGNORECASE)
_OBJECT_ON_A_LINE = re.compile(r"\{.*\}[ \t]*(\r|\n|$)")


class Kind(Enum):
    TRACE = "trace"
    PARQUET = "parquet"
    JSON_LINES = "json lines"
    DELIMITED = "delimited"


class Unpacked(io.RawIOBase):
    """A file's bytes, unpacked if it is gzip. Whatever goes wrong is a `TraceMLError`."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self._path = path
        self._file = file
        self._size = path.stat().st_size
        self._read = 0
        self._stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file

    @property
    def fraction_read(self) -> float:
        return self._file.tell() / max(self._size, 1)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except EOFError as error:
            raise TraceMLError(
                f"{self._path} is truncated: its gzip stream ends early. Copy or export it again."
            ) from error
        except (OSError, zlib.error) as error:
            raise TraceMLError(f"Cannot read {self._path}: {error}. Copy it again.") from error
        self._read += count
        if self._read > MAX_FILE_BYTES:
            raise _too_large(self._path, "unpacks to")
        if self._read > max(_RATIO_FROM_BYTES, MAX_PACKING_RATIO * self._file.tell()):
            raise TraceMLError(
                f"{self._path} unpacks to over {MAX_PACKING_RATIO} times its size, which is the "
                "limit. If it is sound, unpack it with gunzip and import the result."
            )
        return count


def _too_large(path: Path, verb: str) -> TraceMLError:
    return TraceMLError(
        f"{path} {verb} more than {size(MAX_FILE_BYTES)}, which is the size limit for one file. "
        "Export fewer steps, or split it."
    )


@contextmanager
def unpacked(path: Path) -> Iterator[Unpacked]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _too_large(path, "holds")
        file = path.open("rb")
    except OSError as error:
        raise TraceMLError(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        yield Unpacked(path, file)


def head_bytes(path: Path) -> bytes:
    with unpacked(path) as stream:
        return stream.read(_HEAD_BYTES) or b""


def encoding_of(head: bytes) -> str:
    """The encoding of a text file that starts with `head`."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"  # what spreadsheets on Windows save
    return "utf-8-sig"


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def head_text(path: Path) -> str:
    head = head_bytes(path)
    return head.decode(encoding_of(head), errors="replace").lstrip("\ufeff \t\r\n")


def kind_of(path: Path) -> Kind:
    """What a file holds. Its content decides, since names are often wrong."""
    head = head_bytes(path)
    if head.startswith(b"PAR1"):
        return Kind.PARQUET
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TraceMLError(f"{path} is a workbook or a zip archive. Save it as CSV, or unzip it.")
    text = head_text(path)
    if not text and len(head) < _HEAD_BYTES:
        raise TraceMLError(f"{path} is empty.")
    if text.startswith(("{", "[")) and _TRACE_KEY.search(text):
        return Kind.TRACE
    if _suffix(path) in (".jsonl", ".ndjson"):
        return Kind.JSON_LINES
    if line := _OBJECT_ON_A_LINE.match(text):
        several = text[line.end() :].lstrip().startswith("{")
        return Kind.JSON_LINES if several else Kind.TRACE
    if _suffix(path) in (".parquet", ".pq"):
        return Kind.PARQUET
    return Kind.TRACE if _suffix(path) == ".json" else Kind.DELIMITED


def _looks_like_trace(path: Path) -> bool:
    return _suffix(path) == ".json" and bool(_TRACE_KEY.search(head_text(path)))


def find_files(source: Path) -> list[Path]:
    """A file itself; or the traces in a folder or, if it has none, its tables."""
    try:
        if source.is_file():
            return [source]
        if not source.is_dir():
            problem = "is not a regular file" if source.exists() else "does not exist"
            raise TraceMLError(f"{source} {problem}. Give a trace, a step table or a folder.")
        files = [
            path
            for path in sorted(source.iterdir())
            if _suffix(path) in _SUFFIXES and not path.name.startswith(".") and path.is_file()
        ]
    except OSError as error:
        raise TraceMLError(f"Cannot read {source}: {error.strerror}.") from error
    # A rank's file that is empty or damaged must be refused, not passed over.
    traces = [path for path in files if ".trace.json" in path.name or _looks_like_trace(path)]
    found = traces or [path for path in files if _suffix(path) != ".json"]
    if not found:
        raise TraceMLError(
            f"{source} holds no profiler trace (.json, .json.gz) "
            "and no step table (.csv, .tsv, .jsonl, .parquet)."
        )
    return found


def rank_in_name(path: Path) -> int | None:
    named = _RANK_IN_NAME.search(path.name)
    return int(named[1]) if named else None


def _likely_rank(path: Path) -> int | None:
    stated = _RANK.search(head_text(path))
    return int(stated[1]) if stated else rank_in_name(path)


def is_importable(path: Path) -> bool:
    """Whether `path` looks like one job: a trace, a table, or a folder of the traces of its ranks.

    A folder of tables, or of several traces of one rank, may be repeats of a job instead.
    """
    try:
        if path.is_file():
            return _looks_like_trace(path) or _suffix(path) in _SUFFIXES[1:]
        files = find_files(path)
        if not all(map(_looks_like_trace, files)):
            return False
        ranks = set(map(_likely_rank, files))
    except (TraceMLError, OSError):
        return False
    return len(files) == 1 or len(ranks) > 1
