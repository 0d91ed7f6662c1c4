"""The queries that show a finding's evidence. They hold no text from the run, only numbers."""

from collections.abc import Iterable

STEADY = "from steps where status = 'ok' and not warmup"


def _means(timings: Iterable[str]) -> str:
    return ", ".join(f"round(avg({name}_ms), 2) as {name}_ms" for name in dict.fromkeys(timings))


def mean_step(*timings: str) -> str:
    return f"select count(*) as rank_steps, {_means(['wall', *timings])} {STEADY}"


def slowest(timing: str, *columns: str) -> str:
    shown = ", ".join(dict.fromkeys(["attempt, rank, step", "wall_ms", f"{timing}_ms", *columns]))
    return f"select {shown} {STEADY} order by {timing}_ms desc nulls last, step limit 20"


def by_rank(phase: str | None) -> str:
    own = "round(avg(wall_ms - coalesce(sync_ms, 0)), 2) as own_ms"
    shown = _means([phase or "wall", "sync"])
    return (
        f"select rank, {own}, {shown} {STEADY} "
        f"group by rank order by {f'{phase}_ms' if phase else 'own_ms'} desc limit 32"
    )


def slowest_rank(phase: str | None) -> str:
    column = f"{phase or 'wall'}_ms"
    return (
        f"select attempt, step, arg_max(rank, {column}) as slowest_rank, max({column}) as max_ms, "
        f"round(avg({column}), 2) as mean_ms {STEADY} "
        "group by all order by max_ms - mean_ms desc limit 20"
    )


def over_time(values: str, stride: int, source: str = STEADY) -> str:
    return (
        f"select attempt, min(step) as first_step, {values} {source} "
        f"group by attempt, step // {max(stride, 1)} order by attempt, first_step"
    )


def timings_over_time(phase: str | None, stride: int) -> str:
    return over_time(_means(["wall", phase or "wall"]), stride)


def lines(phase: str) -> str:
    return (
        "select location, round(sum(ms)) as ms from stacks "
        f"where phase = '{phase}' and step is not null group by location order by ms desc limit 10"
    )


def system(*readings: str) -> str:
    shown = ", ".join(f"round(avg({name}), 1) as {name}" for name in readings)
    return f"select rank, {shown} from system group by rank order by rank limit 32"


def settings(*keys: str) -> str:
    names = ", ".join(f"'{key}'" for key in keys)
    return f"select distinct key, value from environment where key in ({names}) order by key"
