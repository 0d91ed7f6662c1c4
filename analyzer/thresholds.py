"""Every threshold of the rules, with its reason."""

from dataclasses import dataclass

from traceml.analyzer.result import Severity
from traceml.errors import TraceMLError

# Evidence. A few steps say little, unless someone chose them to profile or they took minutes.
MIN_STEPS = 6
MIN_CHOSEN_STEPS = 3
LONG_STEPS_MS = 60_000
# A line is named when it holds this much of a phase's stack samples. One may be a stray.
LOCATION_SHARE = 0.3
MIN_SAMPLES = 2
# A loss is still worth a mention at this much of the warning threshold.
LESSER_SHARE = 0.5
# A finding that costs less of its phase than this says so, or it would contradict the table.
WHOLE_PHASE = 0.95

# A CPU's speed wanders with its neighbours and its clock, and a short run does not average it out.
WANDER_RUN_MS = 120_000
# So there, all compute together must grow by this much: over time, between ranks, or between
# the ranks in one step...
WANDER_OVER_TIME = 1.20
WANDER_BETWEEN_RANKS = 0.45
WANDER_IN_ONE_STEP = 0.80
# ...unless one phase outgrew the rest of the model by this much, or forward and backward did.
WANDER_ONE_PHASE = 0.18
WANDER_TWO_PHASES = 0.35
# A neighbour on the same physical core slows matrix work and spares a small optimizer. Up to this
# growth of the step over time, a slowdown of both passes is given as a doubt, with no cost.
WANDER_DOUBT = 0.60
# Page faults come and go, so it also takes this many of the phase's usual moves...
WANDER_UNREST = 3.5
# ...and, for both passes, what it may cost a step to refill a heap that shrank this many times...
FAULT_MS_PER_MIB = 2.0
HEAP_FALLS = 5
# ...up to this much growth, which they do not explain.
WANDER_HEAP = 0.80
# A slow machine slows some work more than other work: up to this power of the same factor.
WANDER_UNEVEN = 1.5
# A phase that moved less than this much of another would only add its noise.
LESSER_MOVE = 0.25
# Sleep does not wander, so these shrink with the job's time on a core, but no further than this.
WANDER_ASLEEP = 0.15

# Stalls. A burst of this many steps is a level of its own, and no longer a stall.
STALL_WIDTH = 5
# A stall is this many times the level around it, and lengthens its step by this much.
STALL_RATIO = 3.0
STALL_STEP_SHARE = 0.2
# Irregular stalls in more of the steps than this are just a slow loader.
STALL_MOST_STEPS = 1 / 3
# One pause this short is chance, and would vanish in a longer run.
HICCUP_MS = 1_000
# The start of an epoch is a cause of its own when it is this many times the other stalls.
EPOCH_RATIO = 2.0
# Stalls below this much of a typical one are jitter, and would hide the period.
SMALL_STALL = 0.25
# A period is named when this many of the gaps between stalls are the same.
PERIOD_AGREEMENT = 0.6

# Stragglers. The same ranks hold this much of the lag, and are slow at the same time.
PERSISTENT_SHARE = 0.8
TOGETHER_SHARE = 0.6
# Where the others sometimes lead by this much of the usual lag, a few steps can favour one side by
# chance. The lag then has to be this many standard errors.
CONTESTED = 1 / 3
LAG_ERRORS = 3.0
# Slow in fewer steps than this is no habit.
MIN_LATE_STEPS = 3
# Equal ranks scatter by this much, and the slowest of very many is this far above their mean.
JITTER = 0.07
JITTER_LEAD = 0.15
# A pipeline's bubbles are up to this much of its step, and grow with its slowest stage.
BUBBLES = 1 / 3
# A group is named beside a rotating lag if it accounts for this much of it.
GROUP_PART = 0.25
# Own time follows tokens or samples when they correlate this well.
FOLLOWS_WORK = 0.7
# Of ranks that take turns on the cores, the last is up to this many mean waits behind.
TAKING_TURNS = 3.0
# Waiting that was not measured is taken to be in `other`, unless backward shows this much more.
HIDDEN_IN_BACKWARD = 1.5
# A rank has no part in a checkpoint or a validation if it spends less of the busiest rank's time.
NO_PART = 0.1

# Slowdowns. Smaller changes come from clocks and temperature, and are not worth a search.
MIN_CHANGE = 0.10
# A rough measure of a change, such as its floor or a part of it, need reach only this much of that.
SLACK = 0.8
MIN_DRIFT_STEPS = 20
# Standard errors. Many places are tried, so the usual two would find changes in plain noise.
CHANGE_ERRORS = 4.5
# On a wandering CPU, a level that held this much of the run so far is one of its normal speeds.
SEEN_BEFORE = 0.2
# Its first steps may be fast by chance, before the heap has found its shape.
FAST_START_STEPS = 12
# Each loader worker has two batches ready after warm-up, which last for about this many steps.
PREFETCHED_STEPS = 4
USUAL_WORKERS = 4
# Episodes that cost less than this are not worth reading about; more than a few are a pattern.
MIN_EPISODE_SHARE = 0.02
MOST_EPISODES = 3
# A level lasts for this many points at least, so that a few odd steps make none.
SHORTEST_LEVEL = 6
# Steps have a rhythm, of this length at most, if they differ this much less from a round before.
LONGEST_RHYTHM = 4
RHYTHM_FITS = 0.4
# An edge stands out by itself when it is this many times the scatter beside it. A slope has 3.5.
CRISP_EDGE = 6.0
# In noise, a shape has to leave less than this much of what the next simpler one leaves.
JUMP_FITS, EPISODE_FITS = 0.85, 0.6
# Standard errors by which a jump has to fall short, right at its onset, to be a ramp.
RAMP_ERRORS = 1.0
# A rise is over when this little of it is left.
RECOVERED = 1 / 3
# A drift makes this much of its rise in each of several places, and takes little of it back.
DRIFT_MOVE = 0.05
DRIFT_PLACES = 3
DRIFT_SETBACK = 0.6

# GPU. Gaps between kernels leave a well-fed GPU idle for less of its compute phases than this.
STARVED_IDLE_SHARE = 0.35
# Forward and backward both end with an empty queue in this many steps of a starved GPU.
STARVED_STEPS = 0.5
# NVML's utilization is coarse, so it takes a few readings.
MIN_GPU_READINGS = 3

# CPU. Shares of its time that the training thread waits for a core. Any busy host shows some, so
# it takes more when nothing in the job's own settings accounts for it.
CONTENDED = 0.10
CONTENDED_BY_OTHERS = 0.30
THROTTLED_PERIODS = 0.25
# Threads per core at which the setting is wrong, whatever was measured.
TOO_MANY_THREADS = 4
# A loader worker is computing above the first share of its time, and waiting below the second.
WORKER_BUSY = 0.6
WORKER_WAITING = 0.35
# A thread that sleeps for as long as it fetches, give or take this much, sleeps in its fetches.
SAME_SHARE = 0.15
# Taking a ready batch from a worker, through a socket and shared memory, can take this long.
HANDOVER_MS = 5.0
# The quickest fetches, this share of them, are those most likely to have found their batch ready.
READY_FETCHES = 0.25
# Fewer do when the wait is critical.
READY_WHEN_BEHIND = 0.05
# It takes most of a core to run one more worker.
IDLE_CORE = 0.7

# Memory. A heap that fragments grows by this much before it settles, and more in a large process.
MIN_GROWTH_BYTES = 24 * 2**20
MIN_GROWTH_SHARE = 0.01
# PyTorch tracks the last 128 tensors that came from workers, which fragments the heap for this many
# steps, by about an activation in each. Growth within them has to be larger.
RECEIVING_STEPS = 64
RECEIVING_GROWTH_BYTES = 128 * 2**20
# The process's size is read this often at least, and more often in a short run.
STALE_MS, STALE_SHARE = 500, 0.1
# It takes this many steps, or system samples, to see a trend.
MIN_MEMORY_STEPS, MIN_MEMORY_SAMPLES = 16, 4
# With no steps to mark the end of start-up, a job that is still going gets this long to settle.
WATCHED_START_S = 60
# A leak rises this many times, never by more than this much of its growth: that is one allocation.
MIN_RISES = 3
LARGEST_RISE = 0.6
# A heap that swings ends higher by chance. A leak outgrows its deepest fall this many times.
ABOVE_SWINGS = 2.0
# Allocators and caches fill in the first part of a run.
MEMORY_SETTLING = 0.25
# A leak still grows at this much of its mean rate in the last quarter.
STILL_GROWING = 0.5
MEMORY_NEAR_LIMIT = 0.90
MEMORY_AT_LIMIT = 0.97
# cuDNN makes the allocator retry once or twice while it tries out algorithms.
MIN_RETRIES = 3

# Hangs: no progress for the longer of these.
HANG_S = 10.0
HANG_STEPS = 20
# A phase that finished before may take a little longer this time.
HANG_MARGIN = 1.25
# With no finished step to go by, a live job gets longer, and a compiler longer still.
FIRST_STEP_S = 120.0
COMPILE_S = 1800.0
# Heartbeats come twice a second, so a longer silence means that the whole process stands still.
SILENT_S = 3.0
# A rank that a heartbeat finds this long in one phase is staying there, and not passing through.
STAYING_US = 1_000_000


@dataclass(frozen=True)
class Thresholds:
    """The shares of steady-state wall time at which a finding is a warning, and critical."""

    warning: float = 0.10
    critical: float = 0.25

    def __post_init__(self) -> None:
        if not 0 < self.warning <= self.critical <= 1:
            raise TraceMLError(
                f"The warning threshold ({self.warning * 100:g}%) must be above 0 and at most the "
                f"critical one ({self.critical * 100:g}%), which must be at most 100%."
            )

    def severity(self, share: float) -> Severity:
        if share >= self.critical:
            return "critical"
        return "warning" if share >= self.warning else "info"
