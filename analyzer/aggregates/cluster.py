"""Runs a reduction as Ray tasks, each over a range of the steps."""

import dataclasses
import logging
import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import duckdb

from traceml.analyzer.aggregates.queries import Mapper, Part, Reduction
from traceml.analyzer.aggregates.scan import Rows, reducible
from traceml.analyzer.storage.step_range import StepRange
from traceml.analyzer.storage.tables import OpenRun
from traceml.analyzer.views.database import MEMORY_LIMIT, connect
from traceml.errors import TraceMLError, missing_extra
from traceml.format.segments import ROW_GROUP_ROWS

_CONNECT_S = 10.0


@contextmanager
def ray_mapper(
    address: str, connection: duckdb.DuckDBPyConnection, run: OpenRun, steps: StepRange
) -> Iterator[Mapper]:
    if run.store.temporary:
        raise TraceMLError(
            "--ray needs a run directory that the cluster can read. Make one with: traceml import"
        )
    run.store.folder.drop_copies()  # the workers cannot see this machine's temporary files
    rows = reducible(run, steps)
    first, last = _bounds(connection, run, steps)
    # Ray prints its warnings on standard output, where the result goes.
    with redirect_stdout(sys.stderr), _cluster(address) as ray:
        shared = ray.put((run.store.folder.filesystem, run.unsealed))
        task = ray.remote(num_cpus=1, max_retries=3)(_reduce_range)
        # Every task reads every file's footer, and whole row groups, so more tasks are not free.
        cpus = int(ray.cluster_resources().get("CPU", 1))
        count = max(2, min(cpus, math.ceil(4 * (last - first) / ROW_GROUP_ROWS)))

        def mapper(reduction: Reduction[Part], width: int) -> list[Part]:
            cuts = {(first + (last - first) * n // count) // width * width for n in range(1, count)}
            shares = _shares(rows, sorted(cuts), [state.info.rank for state in run.states])
            try:
                return list(ray.get([task.remote(reduction, share, shared) for share in shares]))
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                if isinstance(cause, duckdb.Error):
                    raise cause from error  # perhaps a damaged file, which can be left out
                raise TraceMLError(
                    f"A Ray task failed: {cause}\n"
                    "Every node needs this version of TraceML, and the run at the same path."
                ) from error

        yield mapper


def _shares(rows: Rows, step_cuts: list[int], ranks: list[int]) -> Iterator[Rows]:
    """Steps are compared across ranks, and samples across time, so samples are shared by rank."""
    tasks, ranks = len(step_cuts) + 1, sorted(set(ranks)) or [0]
    rank_cuts = [-(2**31), *(ranks[len(ranks) * n // tasks] for n in range(1, tasks)), 2**31]
    for ends, (low, high) in zip(
        pairwise([None, *step_cuts, None]), pairwise(rank_cuts), strict=True
    ):
        steps, of_ranks = StepRange(*ends), f"where rank >= {low} and rank < {high}"
        yield dataclasses.replace(
            rows,
            steps=steps.of(rows.steps),
            phases=rows.phases and steps.of(rows.phases),
            stacks=rows.stacks and f"from ({rows.stacks}) {of_ranks}",
            system=f"from ({rows.system}) {of_ranks}",
        )


def _bounds(
    connection: duckdb.DuckDBPyConnection, run: OpenRun, steps: StepRange
) -> tuple[int, int]:
    """Roughly the first and last step. The outer ranges are open, so no row can be missed."""
    ends = [
        end
        for leader in run.leaders()
        for end in connection.execute(f"""
            select min(step), max(step)
            from ({run.rows("steps", (leader.info.attempt, leader.info.rank))})
            where {steps.condition}
        """).fetchall()[0]
        if end is not None
    ]
    return min(ends, default=0), max(ends, default=0)


@contextmanager
def _cluster(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        raise missing_extra("ray", "ray") from error
    try:
        if address == "local":
            raise ValueError("TraceML joins a cluster and starts none")
        if address != "auto":
            # Ray would keep trying for many minutes.
            url = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 6379), _CONNECT_S).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise TraceMLError(
            f"Cannot reach Ray at {address}: {error}. Give the HOST:PORT of `ray start --head`."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _reduce_range(
    reduction: Reduction[Part],
    rows: Rows,
    shared: tuple[Any, dict[str, Any]],
) -> Part:
    filesystem, unsealed = shared
    # It stays open for the results that it holds, and closes once Ray has sent them.
    connection = connect([filesystem])
    connection.execute(f"set threads = 1; set memory_limit = '{MEMORY_LIMIT}'")
    for name, table in unsealed.items():
        connection.from_arrow(table).create(name)
    return reduction(connection, rows)
