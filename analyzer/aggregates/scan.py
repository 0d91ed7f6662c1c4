"""Prepares the rows that are reduced, so that a pass over them reads as little as it can."""

from dataclasses import dataclass

from traceml.analyzer.storage.step_range import StepRange
from traceml.analyzer.storage.tables import SQL_TYPES, OpenRun, file_list, literal
from traceml.format.schema import TABLES

# A longer stretch of host times is no backlog: device timing was given up.
_PENDING_STEPS = 64


@dataclass(frozen=True)
class Rows:
    """Queries for the tables that grow with the steps. Some are None if they have no rows."""

    steps: str
    phases: str | None
    stacks: str | None
    system: str
    # Conditions: for a row of any table in the detected warm-up; for a step that is warm-up,
    # whether detected or stated; for a step that raised; and for one whose device times are due.
    warming: str
    warmup: str
    raised: str
    pending: str
    constant: dict[str, str]  # column of steps -> SQL for the one value that it has

    @property
    def steady(self) -> str:
        return f"(not {self.raised} and not {self.pending} and not {self.warmup})"


def reducible(run: OpenRun, steps: StepRange) -> Rows:
    phases, stacks = (
        steps.of(run.rows(table)) if run.has(table) else None for table in ("phases", "stacks")
    )
    constant = _constant_columns(run)
    rows = steps.of(run.rows("steps"))
    if constant:
        values = ", ".join(f"{value} as {name}" for name, value in constant.items())
        rows = f"select * replace ({values}) from ({rows})"
    # Every pass tests every row with these, so they say no more than they must.
    stated = constant.get("warmup") != "null::BOOLEAN"
    warmup = f"coalesce(warmup, {run.warming})" if stated else run.warming
    all_ok = constant.get("status") == "'ok'::VARCHAR"
    raised = "false" if all_ok else "(status is distinct from 'ok')"
    pending = "false" if "clock" in constant else _pending(run)
    system = steps.of(run.rows("system"))
    return Rows(rows, phases, stacks, system, run.warming, warmup, raised, pending, constant)


def _pending(run: OpenRun) -> str:
    """The condition for the last steps of an unfinished GPU run, which have host times only.

    Those show when work was queued, and would skew figures that are on the device's clock.
    """
    if all(state.state == "completed" for state in run.states):
        return "false"
    starts = run.connection.execute(f"""
        select attempt, min(timed) from (
            select attempt, max(step) as last, max(step) filter (clock = 'device') as timed
            from ({run.rows("steps")}) group by attempt, rank
        ) where last - timed between 1 and {_PENDING_STEPS} group by attempt
    """).fetchall()
    tests = " or ".join(f"(attempt = {attempt} and step > {step})" for attempt, step in starts)
    return f"((clock = 'host') is true and ({tests}))" if tests else "false"


def _constant_columns(run: OpenRun) -> dict[str, str]:
    """Most columns of a run hold one value, or none. The footers show which need no reading."""
    segments = run.store.segments["steps"]
    if not segments:
        return {}
    found = run.connection.execute(f"""
        select path_in_schema, any_value(stats_min_value)
        from parquet_metadata({file_list(run.store, segments)}) where num_values > 0 group by all
        having sum(stats_null_count) = sum(num_values)
            or bool_and((stats_null_count = 0 and stats_min_value = stats_max_value) is true)
            and min(stats_min_value) = max(stats_min_value)
    """).fetchall()
    kinds = TABLES["steps"]
    constant = {
        name: f"{'null' if value is None else literal(value)}::{SQL_TYPES[kinds[name]]}"
        for name, value in found
        if name in kinds and name != "step"
    }
    if constant and "steps" in run.unsealed_names:
        tests = (f"bool_and({name} is not distinct from {v})" for name, v in constant.items())
        query = f"select {', '.join(tests)} from {run.unsealed_names['steps']}"
        holds = run.connection.execute(query).fetchall()[0]
        return dict(pair for pair, same in zip(constant.items(), holds, strict=True) if same)
    return constant
