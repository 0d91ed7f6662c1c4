-- One row per GPU kernel, step and rank, from profiler traces.
select
    run,
    attempt,
    rank,
    step,
    name,  -- The kernel's name.
    kind,  -- `compute`, `communication` or `copy`.
    calls,  -- Launches in the step.
    us / 1e3 as ms,  -- Their total time on the GPU.
from stored.kernels
