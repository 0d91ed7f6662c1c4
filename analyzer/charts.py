"""What the charts show, computed from the aggregates and bounded in size.

Wherever points are merged, the largest of them is kept, so a spike survives any zoom level.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

import polars as pl

from traceml.analyzer.aggregates import Aggregates
from traceml.analyzer.result import Summary
from traceml.trace.schema import PHASES

Values = list[float | None]

# Points of the phase chart at each zoom level. The finest takes about 1 MB with every phase.
_LEVEL_POINTS = (400, 2_000, 10_000)
_LINE_POINTS = 1_000
_HISTOGRAM_BINS = 60
_HEAT_ROWS, _HEAT_COLUMNS = 128, 240
# A stall takes this many times as long as the steps around it, and this much longer.
_STALL_RATIO, _STALL_LEAST_MS, _STALL_WINDOW = 2.0, 2.0, 31
_MOST_STALLS = 200
_MOST_ATTEMPT_MARKS = 50
# One enormous step would flatten all the others, so the axis stops at this many ordinary ones.
_CEILING_RATIO = 4.0
# The heat map's darkest colour, in median steps. The floor keeps noise pale.
_HEAT_TOP = (1.3, 3.0)


@dataclass(frozen=True)
class Line:
    label: str
    values: Values
    style: Literal["area", "line", "peak", "trend", "bars"] = "line"  # areas are stacked phases


@dataclass(frozen=True)
class Level:
    """Point `i` stands for `x[i]` up to `until[i]`, where that is given."""

    x: list[float]
    lines: list[Line]
    until: list[float] | None = None


@dataclass(frozen=True)
class Mark:
    kind: Literal["stall", "change", "guide", "span"]
    x: float
    label: str
    value: float | None = None  # a stall's height, or where a span ends
    phase: str | None = None


@dataclass(frozen=True)
class Heat:
    rows: list[str]
    values: list[Values]  # by row, then by the chart's x
    low: float
    high: float
    marked: list[int]  # rows of the ranks that a finding blames


@dataclass(frozen=True)
class Chart:
    x_unit: Literal["step", "s", "ms"]
    y_unit: Literal["ms", "bytes", "bytes/s", "%", "steps", "rank"]
    levels: list[Level]  # the coarsest first
    marks: list[Mark] = field(default_factory=list)
    # Attempts lie end to end on a step axis: (first x, attempt, what was added to its steps).
    attempts: list[tuple[int, int, int]] = field(default_factory=list)
    ceiling: float | None = None
    log_x: bool = False
    heat: Heat | None = None
    trends: dict[str, float] = field(default_factory=dict)  # growth per step, by line


def charts(summary: Summary, aggregates: Aggregates) -> dict[str, Chart]:
    """Every chart that there is data for, by name."""
    found = dict(_system(summary, aggregates.system))
    if aggregates.series.is_empty():
        return found
    axis = _StepAxis(aggregates)
    steady = axis.place(aggregates.series)
    memory = {
        "training process": "rss_bytes",
        "GPU allocated": "gpu_allocated_bytes",
        "GPU reserved": "gpu_reserved_bytes",
    }
    gpu = {
        "busy": "gpu_busy_ms",
        "idle": "gpu_idle_ms",
        "exposed communication": "gpu_exposed_comm_ms",
    }
    candidates = {
        "phases": _phases(summary, aggregates, axis),
        "distribution": _distribution(summary, aggregates.histograms),
        "ranks": _heat_map(summary, aggregates.cells, axis),
        "memory": _memory(steady, memory, axis),
        "gpu-time": _over_steps(steady, gpu, "ms", axis),
    }
    return {name: chart for name, chart in candidates.items() if chart} | found


def overlay(base: Summary, head: Summary) -> Chart | None:
    """The step times of two runs, against the steps since each one's warm-up."""
    sides = {"base": base.step_time.blocks, "head": head.step_time.blocks}
    ends = {name: list(accumulate(x.steps for x in blocks)) for name, blocks in sides.items()}
    if not all(ends.values()):
        return None
    edges = sorted({0, *ends["base"], *ends["head"]})
    lines = []
    for name, blocks in sides.items():
        places = (bisect_right(ends[name], x) for x in edges[:-1])
        lines.append(Line(name, [blocks[i].wall_ms if i < len(blocks) else None for i in places]))
    return Chart("step", "ms", [Level(list(edges[:-1]), lines, list(edges[1:]))])


def sparkline(series: pl.DataFrame, points: int) -> tuple[float, ...]:
    """The slowest step of each of `points` stretches."""
    if series.is_empty():
        return ()
    return tuple(_merge(series, points, pl.col("wall_ms").max())["wall_ms"].fill_null(0))


class _StepAxis:
    """Lays attempts end to end, because each may count its steps from 0 again."""

    def __init__(self, aggregates: Aggregates) -> None:
        self.attempts: list[tuple[int, int, int]] = []
        keys = pl.concat(
            [
                aggregates.series.select("attempt", "step", end=pl.col("step") + pl.col("steps")),
                aggregates.warmup.select("attempt", "step", end=pl.col("step") + 1),
            ],
            how="vertical_relaxed",
        )
        spans = keys.group_by("attempt").agg(pl.col("step").min(), pl.col("end").max())
        self._spans = spans.sort("attempt").rows()
        free = 0
        for attempt, first, end in self._spans:
            offset = max(free - first, 0) if self.attempts else 0
            self.attempts.append((first + offset, attempt, offset))
            free = end + offset

    def place(self, frame: pl.DataFrame) -> pl.DataFrame:
        offsets = {attempt: offset for _, attempt, offset in self.attempts}
        offset = pl.col("attempt").replace_strict(offsets, default=0, return_dtype=pl.Int64)
        return frame.with_columns(x=pl.col("step") + offset)

    def latest(self, step: int) -> int | None:
        """Where the last attempt that reached `step` has it."""
        pairs = reversed(list(zip(self._spans, self.attempts, strict=True)))
        return next((step + at[2] for span, at in pairs if span[1] <= step < span[2]), None)


def _merge(
    frame: pl.DataFrame, points: int, *kept: pl.Expr, apart: Sequence[str] = ()
) -> pl.DataFrame:
    """About `points` rows, each made from consecutive ones that agree on the columns `apart`."""
    stretch = (pl.int_range(pl.len()) // math.ceil(len(frame) / points)).alias("stretch")
    return frame.group_by(stretch, *apart, maintain_order=True).agg(*kept)


def _values(column: pl.Series) -> Values:
    return column.cast(pl.Float64).fill_nan(None).round_sig_figs(5).to_list()


def _number(value: object) -> float:
    """A Polars reduction's result, which is typed as anything at all."""
    return float(value) if isinstance(value, int | float) else 0.0


def _phases(summary: Summary, aggregates: Aggregates, axis: _StepAxis) -> Chart:
    steady = axis.place(aggregates.series).with_columns(warm=False)
    warmup = axis.place(aggregates.warmup).with_columns(warm=True, steps=1, wall_max_ms="wall_ms")
    rows = pl.concat([steady, warmup], how="diagonal_relaxed").sort("x")
    names = [name for name in PHASES if rows[f"{name}_ms"].max()]
    means = [
        (pl.col(f"{name}_ms") * pl.col("steps")).sum() / pl.col("steps").sum()
        for name in names or ["wall"]
    ]
    kept = [pl.col("x").first(), pl.col("wall_max_ms").max(), pl.col("steps").sum(), *means]
    levels = []
    for points in _LEVEL_POINTS:
        merged = _merge(rows, points, *kept, apart=["warm"] if len(axis.attempts) < points else [])
        lines = [Line(name, _values(merged[f"{name}_ms"]), "area") for name in names or ["wall"]]
        if len(merged) < merged["steps"].sum() or summary.run.ranks > 1:
            lines.append(Line("slowest", _values(merged["wall_max_ms"]), "peak"))
        until = merged["x"] + merged["steps"]
        levels.append(Level(merged["x"].to_list(), lines, until.to_list()))
        if points >= len(rows):
            break
    ordinary = _number(steady["wall_max_ms"].quantile(0.97, "lower"))
    ceiling = min(_CEILING_RATIO * ordinary, 1.25 * _number(steady["wall_max_ms"].max()))
    marks = [*_stalls(steady, names), *_changes(summary, axis)]
    spans = warmup.group_by("attempt").agg(first=pl.col("x").min(), last=pl.col("x").max())
    for _, first, last in spans.sort("attempt").head(_MOST_ATTEMPT_MARKS).rows():
        marks.append(Mark("span", first, "warm-up", last + 1))
    cut = _number(rows["wall_max_ms"].max()) > ceiling > 0
    return Chart("step", "ms", levels, marks, axis.attempts, ceiling if cut else None)


def _stalls(steady: pl.DataFrame, phases: list[str]) -> Iterator[Mark]:
    def usual(column: str) -> pl.Expr:
        return pl.col(column).rolling_median(_STALL_WINDOW, center=True, min_samples=5)

    peak, typical = pl.col("wall_max_ms"), usual("wall_ms")
    # Waiting grows on the other ranks by as much as the cause does on one, so it is blamed last.
    excess = [
        (pl.col("sync_min_ms" if name == "sync" else f"{name}_max_ms") - usual(f"{name}_ms"))
        .fill_null(0)
        .alias(name)
        for name in phases
    ]
    stalled = (peak > _STALL_RATIO * typical) & (peak > typical + _STALL_LEAST_MS)
    stalls = steady.select("x", peak, *excess, stalled=stalled).filter("stalled")
    for row in stalls.top_k(_MOST_STALLS, by=peak).sort("x").iter_rows(named=True):
        phase = max(phases, key=row.__getitem__, default=None)
        yield Mark("stall", row["x"], "stall", row["wall_max_ms"], phase)


def _changes(summary: Summary, axis: _StepAxis) -> Iterator[Mark]:
    for finding in summary.findings:
        if finding.onset_step is not None and (x := axis.latest(finding.onset_step)) is not None:
            yield Mark("change", x, f"{finding.status} from step {finding.onset_step:,}")
    for x, attempt, _ in axis.attempts[1:_MOST_ATTEMPT_MARKS]:
        yield Mark("guide", x, f"attempt {attempt}")


def _distribution(summary: Summary, histograms: pl.DataFrame) -> Chart | None:
    wall = histograms.filter((pl.col("timing") == "wall") & (pl.col("ms") > 0))
    low, high = _number(wall["ms"].min()), _number(wall["ms"].max())
    if low == high:
        return None
    log_x = high > 8 * low
    # More bins than distinct times would draw a comb.
    bins = min(_HISTOGRAM_BINS, max(len(wall), 8))
    if log_x:
        edges = [low * (high / low) ** (index / bins) for index in range(bins + 1)]
    else:
        edges = [low + (high - low) * index / bins for index in range(bins + 1)]
    counts = [0.0] * bins
    places = pl.Series(edges[1:-1]).search_sorted(wall["ms"].cast(pl.Float64), "right")
    for place, rows in zip(places, wall["rows"], strict=True):
        counts[place] += rows
    time = summary.step_time
    tails = {"p50": time.p50_ms, "p90": time.p90_ms, "p99": time.p99_ms}
    marks = [Mark("guide", ms, name) for name, ms in tails.items() if ms is not None]
    level = Level(edges[:-1], [Line("steps", list(counts), "bars")], edges[1:])
    return Chart("ms", "steps", [level], marks, log_x=log_x)


def _heat_map(summary: Summary, cells: pl.DataFrame, axis: _StepAxis) -> Chart | None:
    cells = axis.place(cells).drop_nulls("own_ms")
    if cells["rank"].n_unique() < 2:
        return None

    def stretch(column: str, most: int) -> pl.Expr:
        return (pl.col(column).rank("dense") - 1) // math.ceil(cells[column].n_unique() / most)

    cells = cells.with_columns(row=stretch("rank", _HEAT_ROWS), column=stretch("x", _HEAT_COLUMNS))
    rows = cells.group_by("row").agg(pl.col("rank").min(), last=pl.col("rank").max()).sort("row")
    columns = cells.group_by("column").agg(pl.col("x").min(), until=pl.col("x").max() + 1)
    columns = columns.sort("column")
    peaks = cells.group_by("row", "column").agg(pl.col("own_ms").max().round_sig_figs(4))
    values: list[Values] = [[None] * len(columns) for _ in range(len(rows))]
    for row, column, ms in peaks.iter_rows():
        values[row][column] = ms
    own = peaks["own_ms"]
    low = _number(own.quantile(0.25, "lower"))
    high = min(max(_number(own.max()), _HEAT_TOP[0] * low), _HEAT_TOP[1] * _number(own.median()))
    labels = [f"{first}" if first == last else f"{first}-{last}" for _, first, last in rows.rows()]
    level = Level(columns["x"].to_list(), [], columns["until"].to_list())
    blamed = [rank for finding in summary.findings for rank in finding.ranks]
    marked = cells.filter(pl.col("rank").is_in(blamed))["row"].unique().sort().to_list()
    heat = Heat(labels, values, low, high, marked)
    return Chart("step", "rank", [level], attempts=axis.attempts, heat=heat)


def _peaks(frame: pl.DataFrame, columns: dict[str, str]) -> Level | None:
    """A line for each of `columns` that has data."""
    columns = {label: name for label, name in columns.items() if frame[name].max()}
    if not columns or len(frame) < 2:
        return None
    merged = _merge(frame, _LINE_POINTS, pl.col("x").first(), pl.col(*columns.values()).max())
    lines = [Line(label, _values(merged[name])) for label, name in columns.items()]
    return Level(merged["x"].to_list(), lines)


def _over_steps(
    steady: pl.DataFrame, columns: dict[str, str], unit: Literal["ms", "bytes"], axis: _StepAxis
) -> Chart | None:
    level = _peaks(steady, columns)
    return level and Chart("step", unit, [level], attempts=axis.attempts)


def _memory(steady: pl.DataFrame, columns: dict[str, str], axis: _StepAxis) -> Chart | None:
    if (chart := _over_steps(steady, columns, "bytes", axis)) is None:
        return None
    level = chart.levels[0]
    # A restart frees everything, so a trend belongs to one attempt.
    last = steady.filter(pl.col("attempt") == pl.col("attempt").max())
    for label in ("training process", "GPU allocated"):
        points = last.select("x", columns[label]).drop_nulls()
        if (third := len(points) // 3) < 3:
            continue
        # Through the medians of the first and last thirds, which no spike moves.
        (x0, y0), (x1, y1) = points.head(third).median().row(0), points.tail(third).median().row(0)
        slope = chart.trends[label] = (y1 - y0) / (x1 - x0)
        line = [round(y0 + slope * (x - x0)) if x >= points["x"][0] else None for x in level.x]
        level.lines.append(Line(f"{label}, trend", line, "trend"))
    return chart


def _system(summary: Summary, system: pl.DataFrame) -> Iterator[tuple[str, Chart]]:
    """The last attempt's samples against time, averaged over ranks; for memory, the largest."""
    if system.is_empty():
        return
    rows = system.filter(pl.col("attempt") == pl.col("attempt").max())
    # Ranks sample at different moments. Stretches of their common period line them up.
    period = _number(rows.select(pl.col("time_s").diff().over("rank").median()).item()) or 1.0
    rows = rows.group_by(x=((pl.col("time_s") / period).round() * period).round(2)).agg(
        pl.col("^.*_bytes$").max(), pl.col("^.*_(percent|per_s)$").mean()
    )
    rows = rows.sort("x")
    memory = {"training process": "rss_bytes", "loader workers": "workers_private_bytes"}
    memory |= {"GPU in use": "gpu_used_bytes"}
    host = {"in use": "host_used_bytes", "installed": "host_total_bytes"}
    if rows["cgroup_limit_bytes"].max():
        host = {"in use": "cgroup_used_bytes", "container's limit": "cgroup_limit_bytes"}
    cpu = {"training process": "cpu_percent", "loader workers": "workers_cpu_percent"}
    cpu |= {"waiting for a core": "thread_runqueue_percent", "whole host": "host_cpu_percent"}
    disk = {"reads": "read_bytes_per_s", "writes": "write_bytes_per_s"}
    disk |= {"workers' reads": "workers_read_bytes_per_s"}
    # These would only repeat the chart by step, or show the recorder's own journal.
    adds_memory = not summary.step_time.steps or summary.memory.workers is not None
    uses_disk = any(_number(rows[column].max()) >= 2**20 for column in disk.values())
    wanted: list[tuple[str, Literal["bytes", "bytes/s", "%"], dict[str, str]]] = [
        ("memory-over-time", "bytes", memory if adds_memory else {}),
        ("host-memory", "bytes", host),
        ("cpu", "%", cpu),
        ("gpu", "%", {"utilization": "gpu_util_percent"}),
        ("disk", "bytes/s", disk if uses_disk else {}),
    ]
    for name, unit, columns in wanted:
        if level := _peaks(rows, columns):
            yield name, Chart("s", unit, [level])
