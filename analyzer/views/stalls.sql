-- One row per steady step and phase that stalled: it took three times as long as in the steps
-- around it, and made the step a fifth longer. Five slow steps in a row are a new level and no
-- stall. A phase's time is that of its slowest rank. For `sync` it is that of the quickest, since
-- the rest only wait for it.
with slowest as (
    select run, attempt, step, phase,
        if(phase = 'sync', min(ms), max(ms)) as ms,
        if(phase = 'sync', arg_min(rank, ms), arg_max(rank, ms)) as rank
    from (from steps where steady) unpivot (ms for phase in (
        wall_ms as wall, input_ms as input, h2d_ms as h2d, forward_ms as forward,
        backward_ms as backward, sync_ms as sync, optimizer_ms as optimizer,
        checkpoint_ms as checkpoint, eval_ms as eval, compile_ms as compile, gc_ms as gc,
        other_ms as other
    ))
    group by run, attempt, step, phase
),
/* The largest of the nearby minima removes spikes of any period, and keeps edges sharp. */
lows as (
    select *, min(ms) over (
        partition by run, attempt, phase order by step rows between 2 preceding and 2 following
    ) as low_ms from slowest
),
levels as (
    select *, max(low_ms) over (
        partition by run, attempt, phase order by step rows between 2 preceding and 2 following
    ) as usual_ms from lows
),
judged as (
    select *, max(usual_ms) over (partition by run, attempt, step) as usual_step_ms from levels
)
select
    run,
    attempt,
    rank,
    step,
    phase,  -- A built-in phase, or `wall` for the whole step.
    ms,  -- What it took.
    ms - usual_ms as excess_ms,  -- How much longer that is than in the steps around it.
from judged
where ms >= 3 * usual_ms and excess_ms > usual_step_ms / 5
