-- One row per setting and rank: versions, hardware, loader settings, flags and tags.
select
    run,
    attempt,
    rank,
    key,  -- Such as `package.torch`, `loader.num_workers` or `tag.model`.
    max(value) as value,  -- Always text.
from stored.environment
group by all
