-- One row per layer, sampled step and rank, in deep mode. Figures are the layer's own, without its
-- child modules, so they can be summed.
select
    run,
    attempt,
    rank,
    step,
    layer,  -- The module's qualified name.
    kind,  -- Its class.
    forward_us / 1e3 as forward_ms,  -- Time in forward.
    backward_us / 1e3 as backward_ms,  -- Time in backward.
    parameter_bytes,  -- Its parameters.
    activation_bytes,  -- Its outputs.
    gradient_bytes,  -- The gradients of its parameters.
    optimizer_bytes,  -- The optimizer's state for its parameters.
from stored.layers
