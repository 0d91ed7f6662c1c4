"""Runs a reduction as Ray tasks, each over a share of the run."""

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

from traceml.analyzer.aggregates.plan import Share
from traceml.analyzer.aggregates.read import VIEWS, Mapper, Part, Reduction
from traceml.analyzer.storage.step_range import StepRange
from traceml.analyzer.views.database import MEMORY_LIMIT, Database, connect
from traceml.errors import TraceMLError, missing_extra
from traceml.format.segments import ROW_GROUP_ROWS

_CONNECT_S = 10.0


@contextmanager
def ray_mapper(address: str, database: Database) -> Iterator[Mapper]:
    run = database.runs[0]
    if run.store.temporary:
        raise TraceMLError(
            "--ray needs a run directory that the cluster can read. Make one with: traceml import"
        )
    run.store.folder.drop_copies()  # the workers cannot see this machine's temporary files
    database.create_views(VIEWS)
    definitions = database.definitions(VIEWS)
    ranks = sorted({state.info.rank for state in run.states}) or [0]
    # Rough ends will do: the outer shares are open, so no row can be missed.
    ends = f"select ifnull(min(step), 0), ifnull(max(step), 0) from steps where rank = {ranks[0]}"
    first, last = database.connection.execute(ends).fetchall()[0]
    # Ray prints its warnings on standard output, where the result goes.
    with redirect_stdout(sys.stderr), _cluster(address) as ray:
        shared = ray.put((run.store.folder.filesystem, run.unsealed, definitions))
        task = ray.remote(num_cpus=1, max_retries=3)(_reduce_share)
        # Every task reads every file's footer, and whole row groups, so more tasks are not free.
        cpus = int(ray.cluster_resources().get("CPU", 1))
        count = max(2, min(cpus, math.ceil(4 * (last - first) / ROW_GROUP_ROWS)))

        def mapper(reduction: Reduction[Part], width: int) -> list[Part]:
            cuts = {(first + (last - first) * n // count) // width * width for n in range(1, count)}
            shares = _shares(sorted(cuts), ranks)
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


def _shares(step_cuts: list[int], ranks: list[int]) -> Iterator[Share]:
    tasks = len(step_cuts) + 1
    rank_cuts = [-(2**31), *(ranks[len(ranks) * n // tasks] for n in range(1, tasks)), 2**31]
    for ends, (low, high) in zip(
        pairwise([None, *step_cuts, None]), pairwise(rank_cuts), strict=True
    ):
        yield Share(StepRange(*ends).condition, f"rank >= {low} and rank < {high}")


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


def _reduce_share(
    reduction: Reduction[Part], share: Share, shared: tuple[Any, dict[str, Any], str]
) -> Part:
    filesystem, unsealed, definitions = shared
    with connect([filesystem]) as connection:
        connection.execute(f"set threads = 1; set memory_limit = '{MEMORY_LIMIT}'")
        for name, table in unsealed.items():
            connection.from_arrow(table).create(name)
        connection.execute(definitions)
        return reduction(connection, share)
