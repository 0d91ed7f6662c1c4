"""How much memory a job may use, and the queries that show it."""

import polars as pl

from traceml.analyzer.diagnoses.evidence.run import Evidence

_READINGS = ("cgroup_used_bytes", "cgroup_limit_bytes", "host_used_bytes", "host_total_bytes")
# Memory in use is held against whichever limit has less room.
_IN_CGROUP = (
    "coalesce(cgroup_limit_bytes - cgroup_used_bytes <= host_total_bytes - host_used_bytes, "
    "cgroup_limit_bytes - cgroup_used_bytes is not null)"
)
_USED = f"case when {_IN_CGROUP} then cgroup_used_bytes else host_used_bytes end"
_LIMIT = f"case when {_IN_CGROUP} then cgroup_limit_bytes else host_total_bytes end"


def setting_sql(key: str) -> str:
    return f"(select max(try_cast(value as double)) from environment where key = '{key}')"


GPU_TOTAL_SQL = (
    f"coalesce((select avg(gpu_total_bytes) from system), {setting_sql('gpu.total_bytes')})"
)


def gpu_total(run: Evidence) -> float | None:
    return run.readings.get("gpu_total_bytes") or run.setting("gpu.total_bytes")


def host_usage(samples: pl.DataFrame) -> pl.DataFrame:
    """Each sample's rank, in_cgroup, used and limit."""
    in_cgroup, used, limit = pl.sql_expr([_IN_CGROUP, _USED, _LIMIT])
    usage = samples.select("rank", in_cgroup=in_cgroup, used=used, limit=limit)
    return usage.filter(pl.col("used") >= 0, pl.col("limit") > 0)


def host_usage_sql(run: Evidence) -> str:
    return (
        f"select attempt, rank, time_s, {_USED} as used_bytes, {_LIMIT} as limit_bytes "
        f"from ({run.data.system_sql(_READINGS)}) where used_bytes >= 0 and limit_bytes > 0"
    )
