"""Finds the steps of a profiler trace, and the threads that train."""

from dataclasses import dataclass

import numpy as np

from traceml.analyzer.importers.profiler.events import Role, Rows, Trace
from traceml.analyzer.importers.profiler.intervals import Indices, Intervals
from traceml.errors import TraceMLError

# A last step this much shorter than the others is only the profiler shutting down.
_STUB_SHARE = 0.01
_HOST_WORK = (Role.BACKWARD, Role.OPTIMIZER, Role.MODEL_OP, Role.FORWARD)
_WORK = (*_HOST_WORK, Role.LAUNCH, Role.GRAPH_LAUNCH)


@dataclass(frozen=True)
class Steps:
    numbers: Indices
    host: Intervals  # when the host ran each
    loop: Indices  # the thread of the training loop
    autograd: Indices  # the threads that run backward for it, if it does not itself
    notes: tuple[str, ...]

    @property
    def threads(self) -> Indices:
        return np.append(self.loop, self.autograd)


def find_steps(trace: Trace) -> Steps:
    if len(marks := trace.rows(Role.STEP)):
        return _marked(trace, marks)
    marks = trace.rows(Role.OPTIMIZER)
    # An optimizer that is fused into backward steps once for each parameter.
    marks = marks[~trace.during(Role.BACKWARD).holds(marks["start"])]
    if len(marks):
        return _by_optimizer(trace, marks)
    if not len(trace.spans):
        raise TraceMLError(f"{trace.path} has no steps: it holds no events of torch.profiler.")
    only_device = len(trace.rows(Role.KERNEL)) and not len(trace.rows(Role.OP, Role.MODEL_OP))
    raise TraceMLError(
        f"{trace.path} has no steps: "
        + ("it holds only GPU kernels, with " if only_device else "it has ")
        + "no ProfilerStep marks and no optimizer steps. Profile with ProfilerActivity.CPU among "
        "the activities and with a schedule, and call prof.step() after each step."
    )


def _threads(trace: Trace, marks: Rows) -> tuple[Indices, Indices]:
    marking = np.flatnonzero(np.bincount(marks["thread"]))
    if len({trace.threads[thread][0] for thread in marking}) > 1:
        raise TraceMLError(
            f"{trace.path} has the steps of several processes, as a merged trace does. "
            "Import the folder of the ranks' own files."
        )
    ids = trace.threads[np.bincount(marks["thread"]).argmax()]
    # The same id may be spelled as a number and as a string.
    loop = [thread for thread, other in enumerate(trace.threads) if other == ids]
    backward = np.flatnonzero(np.bincount(trace.rows(Role.BACKWARD)["thread"]))
    return np.array(loop), np.array([t for t in backward if t not in loop], np.intp)


def _marked(trace: Trace, marks: Rows) -> Steps:
    loop, autograd = _threads(trace, marks)
    numbers = np.array([int(trace.names[name].partition("#")[2]) for name in marks["name"]])
    # Two profilers at once mark each step twice.
    again = (numbers[1:] == numbers[:-1]) & (marks["start"][1:] < marks["end"][:-1])
    marks, numbers = marks[np.append(True, ~again)], numbers[np.append(True, ~again)]
    start, end = marks["start"].copy(), marks["end"]
    if len(wrong := np.flatnonzero((np.diff(numbers) <= 0) | (np.diff(end) < 0))):
        raise TraceMLError(
            f"{trace.path}: ProfilerStep#{numbers[wrong[0] + 1]} does not follow "
            f"ProfilerStep#{numbers[wrong[0]]} in number and in time. Import one profile at a time."
        )
    start[1:] = np.where(np.diff(numbers) == 1, end[:-1], np.maximum(start[1:], end[:-1]))
    host = Intervals(start, end)
    if not _ends_in_stub(trace, host):
        return Steps(numbers, host, loop, autograd, ())
    note = f"ProfilerStep#{numbers[-1]} is left out: the profiler stopped before its work was done."
    return Steps(numbers[:-1], host[:-1], loop, autograd, (note,))


def _ends_in_stub(trace: Trace, host: Intervals) -> bool:
    """Whether the last step is the one that the final prof.step() opened."""
    if len(host) < 2:
        return False
    for roles in (_WORK, (Role.BACKWARD,)):
        work = host.count(trace.rows(*roles)["start"])
        if work[:-1].all() and not work[-1]:
            return True
    lengths = host.end - host.start
    return bool(lengths[-1] < _STUB_SHARE * lengths[:-1].min())


def _by_optimizer(trace: Trace, marks: Rows) -> Steps:
    loop, autograd = _threads(trace, marks)
    end = trace.during(Role.OPTIMIZER, threads=loop).end
    # Optimizers that step on the same gradients, with no backward between them, end one step.
    if len(backward := trace.rows(Role.BACKWARD)["start"]):
        end = end[np.append(np.diff(np.searchsorted(backward, end)) > 0, True)]
    work = trace.rows(Role.FETCH, Role.ZERO_GRAD, *_HOST_WORK, threads=np.append(loop, autograd))
    host = Intervals(np.append(work["start"][0], end[:-1]), end)
    note = "The trace has no ProfilerStep marks, so a step ends when the optimizer has stepped."
    return Steps(np.arange(len(end)), host, loop, autograd, (note,))
