-- One row per number given to `traceml.log`.
select
    run,
    attempt,
    rank,
    step,
    name,  -- The keyword.
    value,  -- The number. It may be NaN.
from stored.metrics
