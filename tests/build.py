"""Builds runs whose answers are known, in the recorder's file layout."""

import numpy as np
import polars as pl

from traceml.format.layout import RankInfo, Span, write_info
from traceml.format.schema import PHASES
from traceml.format.segments import write_segment

START_US = 1_700_000_000_000_000
HEALTHY = {"input": 1.0, "forward": 30.0, "backward": 60.0, "optimizer": 8.0, "other": 1.0}


def step_rows(steps=200, ranks=1, *, noise=0.02, seed=0, attempt=0, collective_ms=1.0, **columns):
    """Rows of the `steps` table for a healthy job of 100 ms a step, changed by `columns`.

    A keyword is a phase (in ms) or another column. Its value is a constant, or a function of two
    arrays, (step, rank). Unless `sync` is given, ranks wait for the slowest, as under DDP.
    """
    random = np.random.default_rng(seed)
    step, rank = np.meshgrid(np.arange(steps), np.arange(ranks), indexing="ij")

    def values(given):
        return np.broadcast_to(given(step, rank) if callable(given) else given, step.shape)

    us = {}
    for phase in PHASES:
        jitter = np.exp(noise * random.standard_normal(step.shape))
        given = columns.get(phase, HEALTHY.get(phase, 0.0))
        us[phase] = (values(given) * jitter * 1000).round().astype(np.int64)
    if ranks > 1 and "sync" not in columns:
        own = sum(us.values())
        us["sync"] = own.max(axis=1, keepdims=True) - own + round(collective_ms * 1000)
    wall = sum(us.values())
    table = {
        "attempt": values(attempt),
        "rank": rank,
        "step": step,
        "start_us": START_US + attempt * 10**9 + wall.cumsum(axis=0) - wall,
        "clock": values("host"),
        "status": values("ok"),
        "wall_us": wall,
        "rss_bytes": values(500 * 2**20),
        **{f"{phase}_us": value for phase, value in us.items()},
        **{name: values(given) for name, given in columns.items() if name not in PHASES},
    }
    return pl.DataFrame({name: value.ravel() for name, value in table.items()})


def write_run(path, steps, *, info=None, environment=None, **tables):
    """Write `steps`, and other tables given as frames or lists of dicts, as a run at `path`.

    `info` holds fields of RankInfo, or is a function from a rank to them. Rows of other tables
    default to attempt 0 and rank 0. Call it again with another attempt's rows to add that attempt.
    """
    frames = {"steps": steps} | {name: pl.DataFrame(rows) for name, rows in tables.items()}
    if environment:
        pairs = [{"key": key, "value": str(value)} for key, value in environment.items()]
        keys = steps.select("attempt", "rank").unique()
        frames["environment"] = keys.join(pl.DataFrame(pairs), how="cross")
    for name, frame in frames.items():
        defaults = {key: pl.lit(0) for key in ("attempt", "rank") if key not in frame.columns}
        for (attempt, rank), rows in frame.with_columns(**defaults).group_by("attempt", "rank"):
            segment = path / name / Span(attempt, rank, 0, 0).segment_name
            write_segment(segment, name, [rows.to_arrow()])
    for (attempt, rank), rows in steps.group_by("attempt", "rank"):
        fields = {
            "source": "auto",
            "state": "completed",
            "world_size": steps["rank"].n_unique(),
            "host": "node0",
            "start_us": rows["start_us"].min() - 2_000_000,
            "end_us": (rows["start_us"] + rows["wall_us"]).max(),
            "step_rows": len(rows),
        } | ((info(rank) if callable(info) else info) or {})
        write_info(path, RankInfo(attempt, rank, **fields))
    return path


def build_run(path, steps=200, ranks=1, *, info=None, environment=None, **columns):
    """`step_rows` and `write_run` in one."""
    return write_run(path, step_rows(steps, ranks, **columns), info=info, environment=environment)
