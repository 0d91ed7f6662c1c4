"""Runs every query that an analysis needs: over the steps, and over the tables beside them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import duckdb

from traceml.analyzer.aggregates.held import Held
from traceml.analyzer.aggregates.plan import Plan, count, make_plan
from traceml.analyzer.aggregates.reduce import reduce_steps
from traceml.analyzer.aggregates.scan import Rows
from traceml.analyzer.storage.step_range import StepRange
from traceml.analyzer.storage.tables import OpenRun
from traceml.format.schema import TABLES

STACK_ROWS = 50_000
_SYSTEM_ROWS = 100_000
_EVENT_ROWS = 5_000


Part = TypeVar("Part")
Reduction = Callable[[duckdb.DuckDBPyConnection, Rows], Part]


class Mapper(Protocol):
    def __call__(self, reduction: Reduction[Part], width: int) -> list[Part]:
        """Run a reduction here, or on a cluster with the steps cut at multiples of `width`."""


@dataclass(frozen=True)
class Results:
    plan: Plan
    parts: list[dict[str, Held]]  # one from each task
    layers: Held
    events: Held
    environment: dict[str, str]


def query(
    connection: duckdb.DuckDBPyConnection, run: OpenRun, steps: StepRange, mapper: Mapper
) -> Results:
    plan = make_plan([found for part in mapper(count, 1) for found in part])
    stretches = min(2_000, max(20, _SYSTEM_ROWS // max(1, len(run.states))))
    events = f"""
        select * exclude (time_us) from ({run.rows("events")}) where {steps.condition}
        order by attempt, step, rank, time_us limit {_EVENT_ROWS}
    """
    return Results(
        plan=plan,
        parts=mapper(partial(_reduce, plan, stretches), plan.width),
        layers=Held(connection, "layer_means", _layers(run, steps)),
        events=Held(connection, "first_events", events),
        environment=_environment(connection, run),
    )


def _reduce(
    plan: Plan, stretches: int, connection: duckdb.DuckDBPyConnection, rows: Rows
) -> dict[str, Held]:
    """All that grows with the run."""
    results = reduce_steps(plan, connection, rows)
    results["system"] = Held(connection, "system_means", _system(rows, stretches, plan.last_step))
    if rows.phases:
        sums = f"""
            select phase, clock, sum(us::double) as us from ({rows.phases})
            where not {rows.warming} group by all
        """
        results["phases"] = Held(connection, "phase_sums", sums)
    if rows.stacks:
        sums = f"""
            select attempt, rank, phase, location, sum(us::double) as us, count(*) as samples
            from ({rows.stacks}) where not {rows.warming} and step <= {plan.last_step}
            group by all order by us desc, attempt, rank, phase, location limit {STACK_ROWS}
        """
        results["stacks"] = Held(connection, "stack_sums", sums)
    return results


def _system(rows: Rows, stretches: int, last_step: int) -> str:
    """Each rank's samples, averaged over that many stretches of time if there are more."""
    readings = [
        f"max({name}) as {name}" if kind == "string" else f"avg({name}) as {name}"
        for name, kind in list(TABLES["system"].items())[4:]
    ]
    return f"""
        select attempt, rank, avg(time_us - first_us) / 1e6 as time_s, max(step) as step,
            bool_and(coalesce(not {rows.warming} and step <= {last_step}, false)) as steady,
            {", ".join(readings)}
        from ({rows.system}) join (
            select attempt, rank, min(time_us) as first_us, count(*) as n,
                (max(time_us) - min(time_us)) // {stretches} + 1 as stretch_us
            from ({rows.system}) group by all
        ) using (attempt, rank)
        group by attempt, rank, (time_us - first_us) // if(n > {stretches}, stretch_us, 1)
    """


def _layers(run: OpenRun, steps: StepRange) -> str:
    def latest(name: str) -> str:
        return f"coalesce(arg_max({name}, (attempt, step, -rank)), 0) as {name}"

    def timed(name: str) -> str:
        return f"avg({name}_us) / 1e3 as {name}_ms"

    return f"""
        select layer, max(kind) as kind, {timed("forward")}, {timed("backward")},
            {latest("parameter_bytes")}, {latest("optimizer_bytes")},
            coalesce(max(activation_bytes), 0) as activation_peak_bytes,
            coalesce(max(gradient_bytes), 0) as gradient_peak_bytes,
            {latest("activation_bytes")}, {latest("gradient_bytes")}
        from ({run.rows("layers")}) where {steps.condition} and layer is not null
        group by layer order by layer
    """


def _environment(connection: duckdb.DuckDBPyConnection, run: OpenRun) -> dict[str, str]:
    if not run.has("environment"):
        return {}
    owners = [s.span[:2] for s in run.store.segments["environment"] if s.span]
    owners += [span[:2] for span in run.store.journals]
    owner = min(owners, key=lambda key: (-key[0], key[1]), default=None)
    settings = connection.execute(f"""
        select key, max(value) from (
            from ({run.rows("environment", owner)})
            qualify rank() over (order by attempt desc, rank) = 1
        ) where key is not null and value is not null group by key order by key
    """)
    return dict(settings.fetchall())
