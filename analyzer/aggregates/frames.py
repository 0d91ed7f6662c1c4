"""What rules and reports see of a run: frames whose size is bounded, however large the run is.

"Steady" rows are those with status `ok` that are not warm-up. A phase that was not measured is a
column of nulls. `<t>` stands for `wall` and for each phase.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from traceml.analyzer.storage.states import RankState

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Aggregates:
    # Steady steps in order, one row per step, or per `width` steps in a very long run:
    #   attempt, step (the first), steps (how many), ranks (rows per step), slowest_step
    #   <t>_ms      mean over ranks and steps
    #   <t>_max_ms  the largest of any rank and step
    #   own_max_ms  the largest wall - sync;  sync_min_ms  the least sync
    #   samples, tokens  mean per rank and step;  epoch_start  whether any rank began an epoch
    #   rss_bytes, gpu_allocated_bytes, gpu_reserved_bytes  the largest of any rank
    #   caught_up_forward, caught_up_backward  fraction of rows;  gpu_busy_ms, gpu_idle_ms,
    #   gpu_exposed_comm_ms  means
    series: pl.DataFrame
    width: int
    # The same columns, always one row per step: `series` itself, or else its last stretch.
    detail: pl.DataFrame
    # Steady rows of the `steps` view, for comparing ranks step by step: all of them or, in a large
    # run, every rank of a pseudo-random subset of the steps. Sorted by attempt, step and rank:
    #   attempt, step, rank, <t>_ms, own_ms, samples, tokens, rss_bytes, gpu_allocated_bytes
    cells: pl.DataFrame
    # One row per attempt and rank that has any step:
    #   attempt, rank, host, group, rows (all), steps (steady), errors, first_step, last_step,
    #   start_us (of the first step), total_ms and warmup_ms (sums over all and over warm-up rows),
    #   <t>_ms and own_ms (steady means), <t>_max_ms (over all finished rows, warm-up included),
    #   device_rows, batches, samples, tokens (steady sums),
    #   rss_peak_bytes, gpu_peak_bytes, gpu_reserved_peak_bytes, gpu_alloc_retries
    ranks: pl.DataFrame
    # Histograms of steady rows: timing ("wall" or a phase), ms, rows. Exact in a small run.
    histograms: pl.DataFrame
    # Warm-up steps: attempt, step, <t>_ms (means over ranks).
    warmup: pl.DataFrame
    # The user's own phases in steady rows: phase, ms (mean per step and rank).
    user_phases: pl.DataFrame
    # Stack samples of steady steps, the costliest first:
    #   attempt, rank, phase, location, ms (total), samples
    stacks: pl.DataFrame
    # The `system` view, averaged over stretches of time where there are many samples:
    #   attempt, rank, time_s (since the rank's first sample), step, steady, and each reading
    system: pl.DataFrame
    # Per layer, over ranks and sampled steps: the fields of result.Layer but `count`.
    layers: pl.DataFrame
    # The first rows of the `events` view: attempt, rank, step, kind, phase, location, layer, detail
    events: pl.DataFrame
    environment: dict[str, str]  # of the lowest rank of the last attempt
    states: tuple[RankState, ...]  # sorted by attempt and rank
    missing_ranks: tuple[int, ...]  # of the last attempt: within its world size, but with no files
    # Of the last launcher, if it has ended: all that is known of a job that died before recording.
    exit_code: int | None = None
