-- One row per rank, about once a second. A reading that the platform lacks is NULL.
select
    run,
    attempt,
    rank,
    step,
    time_us / 1e3 as time_ms,  -- Since the Unix epoch, on this rank's host.
    cpu_percent,  -- The process. 100 is one core.
    thread_cpu_percent,  -- The training thread.
    thread_runqueue_percent,  -- Time that the training thread was ready to run and had no core.
    host_cpu_percent,  -- Load of the cores that the process may use. 100 is all of them.
    host_iowait_percent,  -- Time that those cores waited for I/O.
    cpu_limit_cores,  -- The lesser of the affinity mask and the cgroup's quota.
    cpu_throttled_percent,  -- Scheduling periods in which the cgroup hit its quota.
    threads,  -- Threads of the process.
    voluntary_switches_per_s,  -- Context switches from blocking.
    involuntary_switches_per_s,  -- Context switches from being preempted.
    read_bytes_per_s,  -- Read by the process.
    write_bytes_per_s,  -- Written by the process.
    host_read_bytes_per_s,  -- Read from the host's disks.
    host_write_bytes_per_s,  -- Written to the host's disks.
    rss_bytes,  -- Resident memory of the process.
    host_used_bytes,  -- The host's memory in use.
    host_total_bytes,  -- The host's memory.
    cgroup_used_bytes,  -- The cgroup's memory in use, less the page cache that can be reclaimed.
    cgroup_limit_bytes,  -- The cgroup's limit.
    workers,  -- Loader workers.
    workers_cores,  -- Cores that any of them may use.
    workers_cpu_percent,  -- Their CPU use, summed.
    workers_runqueue_percent,  -- Their time without a core, summed.
    workers_read_bytes_per_s,  -- Read by them.
    workers_private_bytes,  -- Memory that they share with no other process.
    gpu_util_percent,  -- Time with a kernel running, from NVML.
    gpu_power_w,  -- Power draw.
    gpu_temperature_c,  -- Temperature.
    gpu_sm_mhz,  -- Core clock.
    gpu_memory_mhz,  -- Memory clock.
    gpu_used_bytes,  -- The GPU's memory in use, by all processes.
    gpu_total_bytes,  -- The GPU's memory.
    gpu_throttle,  -- Why the clocks are held down, comma-separated; empty if they are not.
from stored.system
