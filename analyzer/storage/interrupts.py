"""Lets Ctrl-C stop a query.

This sets no signal handler. Polars has one of its own, which Python cannot see or put back.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import duckdb

_POLL_S = 0.1

_Result = TypeVar("_Result")


@contextmanager
def as_keyboard_interrupt() -> Iterator[None]:
    """Let Ctrl-C through as itself. During a query DuckDB turns it into a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


def interruptibly(connection: duckdb.DuckDBPyConnection, work: Callable[[], _Result]) -> _Result:
    """Do long queries on `connection` in another thread, and stop them at Ctrl-C.

    On its own, DuckDB first waits for its threads, and ignores signals while it fetches a result.
    """
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(work)
        except RuntimeError:  # in an exit handler, pools take no more work
            return work()
        try:
            while not running.done():
                wait([running], _POLL_S)  # with Polars' handler, no signal ends an untimed wait
        finally:
            while not running.done():  # an interrupt between two statements is lost
                connection.interrupt()
                wait([running], _POLL_S)
        return running.result()
