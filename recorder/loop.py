"""Follows one training loop: where its steps begin and end, and what each step's row says."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import torch

from traceml.format.layout import Failure
from traceml.recorder import faults, shortcut
from traceml.recorder.batches import Batches
from traceml.recorder.device_steps import DeviceSteps
from traceml.recorder.fetches import Prefetchers
from traceml.recorder.forward import Forwards
from traceml.recorder.patches import hide_from_compiler, listeners
from traceml.recorder.position import Position
from traceml.recorder.stacks import locate
from traceml.recorder.survey import Survey
from traceml.recorder.timeline import (
    BACKWARD,
    EVAL,
    FORWARD,
    INPUT,
    MOVABLE,
    OPTIMIZER,
    OTHER,
    SLOTS,
    Timeline,
    evaluate_held,
    keep_held,
    phase_name,
)
from traceml.recorder.turns import Turns
from traceml.recorder.warning import warn_once

if TYPE_CHECKING:
    from traceml.recorder.session import Session

# Entering one of these by hand ends start-up. Saving or compiling first does not.
_STARTS_TRAINING = (INPUT, FORWARD, BACKWARD, OPTIMIZER, EVAL)


@dataclass(eq=False, slots=True)
class OpenPhase:
    slot: int
    outer: int

    @property
    def is_enclosed(self) -> bool:
        """Whether it is the user's own, inside a built-in one: a part of a forward, say."""
        return self.outer < OTHER <= self.slot


@hide_from_compiler
@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Loop:
    session: "Session"
    timeline: Timeline = field(default_factory=Timeline)
    batches: Batches = field(init=False)
    forwards: Forwards = field(init=False)
    survey: Survey = field(init=False)
    turns: Turns = field(default_factory=Turns)
    prefetchers: Prefetchers = field(default_factory=Prefetchers)
    thread: int | None = field(default_factory=get_ident)  # None once recording has ended
    step: int | None = None  # the open one; None during start-up
    idle: bool = False  # nothing of the open step has been fetched or run yet
    watched: int = 1 << OTHER
    unwatched: tuple[int, ...] = ()  # hooked only to serve another phase
    # Who ends steps: trace_step if the script has one, else a framework, else the optimizer.
    has_blocks: bool = False
    in_block: bool = False
    has_framework: bool = False
    # Nested loaders and optimizers count once.
    fetching: bool = False
    stepping: bool = False
    stepped_in_backward: bool = False
    uses_ddp: bool = False
    saw_model: bool = False
    compiling: int | None = None  # the slot that the compiler displaced
    evaluating: int = 0  # open phases called "eval"
    enclosed: int = 0  # open phases inside which no module is an outermost one
    collectives: int = 0
    global_step: int | None = None
    fault: tuple[tuple[int, int], Failure] | None = None  # the last exception, and its identity
    _owner: threading.Thread = field(default_factory=threading.current_thread)
    _open_phases: list[OpenPhase] = field(default_factory=list)
    _start_ns: int = 0
    _epoch: int | None = None
    _earlier_collectives: int = 0

    begin_usual = shortcut.begin
    end_usual = shortcut.end

    def __post_init__(self) -> None:
        self.batches = Batches(self.timeline)
        self.forwards = Forwards(self)
        self.survey = Survey(self)

    def safely(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as bug:  # noqa: BLE001
            self.give_up(bug)
            return None

    def give_up(self, bug: Exception) -> None:
        if faults.is_from_signal_handler(bug):
            raise bug
        if self.thread is not None:
            self.stop()
            message = f"Steps are no longer recorded, after an error in TraceML: {bug!r}."
            warn_once(f"{message} Training goes on.")
            self.session.note(message)

    def hook_raised(self, error: BaseException, outer: int) -> None:
        """A bug ends the recording. An interrupt goes on, and `outer` is put back on top."""
        if isinstance(error, Exception) and not faults.is_from_signal_handler(error):
            self.give_up(error)
            return
        top = self.timeline.top
        if top != outer and self.thread == get_ident():
            # Hooks set these two only while their phase is open.
            self.fetching &= top != INPUT
            self.stepping &= top != OPTIMIZER
            self.timeline.enter(outer)
        raise error

    def stop(self) -> None:
        self.thread = self.timeline.device = None
        for hook in [hook for hook, loop in listeners.items() if loop is self]:
            del listeners[hook]

    def watch(self, slot: int) -> None:
        self.watched |= 1 << slot
        if slot in self.unwatched:
            self.unwatched = tuple(other for other in self.unwatched if other != slot)

    def is_training_thread(self) -> bool:
        """True also on the thread that autograd runs a GPU's backward on while that one waits."""
        return self.thread == get_ident() or (
            self.timeline.top < OTHER
            and self.thread is not None
            and torch._C._current_graph_task_id() != -1
        )

    def adopt_thread(self) -> bool:
        """Follow this thread, which is training, unless the one being followed trains as well."""
        busy = self.step or self.in_block or self.timeline.top < OTHER
        if self.thread is None or (busy and self._owner.is_alive()):
            return False
        self.thread, self._owner = get_ident(), threading.current_thread()
        self.session.writer.thread_id = self.thread
        return True

    def begin(self) -> bool:
        """End start-up and open step 0, unless this process turns out to be a loader's worker."""
        if torch.utils.data.get_worker_info() is not None:
            self.stop()
            return False
        self.session.start_writing_if_likely_rank()
        self.survey.begin()
        self.timeline.enter(self.timeline.top)
        self.timeline.ns = [0] * len(self.timeline.ns)
        self._start_ns = self.timeline.since_ns
        self.step = 0
        self._follow_device()
        return True

    def end_step(
        self, samples: int | None = None, tokens: int | None = None, error: bool = False
    ) -> None:
        step, timeline, session = self.step, self.timeline, self.session
        if step is None or self.thread is None:
            return
        if not session.is_writing:
            session.start_writing()
        timeline.enter(timeline.top)
        batches, fetched_samples, epoch_start = self.batches.end_step()
        fresh = [0] * len(timeline.ns)
        slots, timeline.ns = timeline.ns, fresh
        start_ns, self._start_ns = self._start_ns, timeline.since_ns
        self.step, self.idle = step + 1, True
        if self.survey.due:
            self.survey.end_step(step, slots)
        if self._epoch is not None:
            self._epoch += epoch_start
        elif batches:
            self._epoch = 0
        if timeline.user_slots or self.unwatched:
            phases = timeline.phases(slots, self.unwatched)
        else:
            phases = slots[: OTHER + 1]
        writer = session.writer
        writer.add_step(
            (
                step,
                start_ns,
                phases,
                self.watched,
                error,
                (fetched_samples or None) if samples is None else samples,
                tokens,
                self.global_step,
                self._epoch,
                epoch_start,
                batches if self.watched & 1 << INPUT else None,
                self.collectives - self._earlier_collectives if "sync" in listeners else None,
            )
        )
        self._earlier_collectives = self.collectives
        self.global_step = None
        if self.turns.waiting:
            self.turns.waiting.clear()
        if not error:
            self.fault = None
        if timeline.user_slots:
            for name, ns in timeline.user_phases(slots):
                writer.add("phases", (step, "host", name, ns // 1000))
        if timeline.device is not None:
            timeline.device.end_step(step, self.unwatched, (FORWARD, BACKWARD))
        if session.device.timing or timeline.device is not None:
            self._follow_device()
        if session.deep is not None:
            session.deep.end_step(step, self.turns.optimizers.values())

    def end_step_by_optimizer(self) -> None:
        if self.has_blocks or self.has_framework:
            self.turns.waiting.clear()
        else:
            self.end_step()

    def begin_block(self, model: Any) -> bool:
        """Prepare for a `trace_step` block. False if it makes no step, as a nested one does."""
        if self.in_block or (self.thread != get_ident() and not self.adopt_thread()):
            return False
        if self.step is None and torch.utils.data.get_worker_info() is not None:
            return False
        if not self.has_blocks or self.survey.due:
            self.session.start_writing()
            self.has_blocks = True
            self.survey.saw_block(model)
        if self.step is None:
            self.begin()
        return True

    def begin_phase(self, name: str) -> OpenPhase | None:
        if self.thread != get_ident():
            return None
        slot = SLOTS.get(name)
        if slot is None:
            slot = self.timeline.user_slot(name)
        else:
            self.watch(slot)
            if slot in _STARTS_TRAINING and self.step is None and not self.begin():
                return None
            self.evaluating += slot == EVAL
        self._open_phases.append(opened := OpenPhase(slot, self.timeline.enter(slot)))
        self.enclosed += opened.is_enclosed
        return opened

    def end_phase(self, opened: OpenPhase, error: BaseException | None = None) -> None:
        """Leave a phase, and any that were left open inside it."""
        if opened not in self._open_phases:
            return
        if isinstance(error, Exception | KeyboardInterrupt) and not isinstance(
            error, StopIteration
        ):
            self.note_error(error)
        while True:
            last = self._open_phases.pop()
            self.evaluating -= last.slot == EVAL
            self.enclosed -= last.is_enclosed
            # A generator can leave a phase long after whatever surrounded it has ended.
            if self.timeline.top == last.slot:
                self.timeline.enter(last.outer)
            if last is opened:
                return

    def note_error(self, error: BaseException) -> None:
        """Record an exception where it is first seen, which is where its phase is still open."""
        key = faults.identify(error)
        if self.fault and self.fault[0] == key and self.fault[1].step == self.step:
            return
        if self.thread is None:
            return
        fault = faults.describe(error, self.step, self._phase(), self.session.deep)
        if fault.location is None:
            fault = replace(fault, location=locate(sys._getframe()))
        self.fault = key, fault
        kind = "out_of_memory" if fault.out_of_memory else "exception"
        detail = f"{fault.type}: {fault.message}"
        self.session.writer.event(
            kind, fault.step, fault.phase, fault.location, fault.layer, detail
        )

    def leave(self, outer: int, result: Any, error: BaseException | None) -> None:
        """End a hooked call."""
        if error is not None:
            self.note_error(error)
        self.timeline.enter(outer)

    def leave_failed(self, outer: int, error: BaseException) -> None:
        """Leave a forward, backward or update that raised. With no `trace_step`, its step ends."""
        ends_step = outer >= OTHER and not (self.has_blocks or self._phase() == "eval")
        self.note_error(error)
        self.timeline.enter(outer)
        if ends_step and not self.stepping:
            self.end_step(error=True)

    def describe_failure(self, error: BaseException) -> Failure:
        """A fatal exception, with the step and phase in which it or its cause arose."""
        cause: BaseException | None = error
        seen = set()
        while self.fault and cause is not None and id(cause) not in seen:
            if self.fault[0] == faults.identify(cause):
                break
            seen.add(id(cause))
            cause = cause.__cause__ or cause.__context__
        else:
            self.note_error(error)
        fault = faults.describe(error, self.step, self._phase(), self.session.deep)
        if self.fault:
            first = self.fault[1]
            fault = replace(fault, step=first.step, phase=first.phase, layer=first.layer)
        return fault

    def position(self) -> Position:
        """Where the training thread is. Another thread asks, so take a consistent copy."""
        timeline, batches = self.timeline, self.batches
        for _ in range(3):
            since_ns = timeline.since_ns
            step, phase, slots = self.step, self._phase(), timeline.ns[:]
            if since_ns == timeline.since_ns:
                break
        fetched = batches.total + batches.count
        if not batches.validating:
            fetched += batches.open_count
        (evaluate_held if batches.validating else keep_held)(slots)
        phases = timeline.phases(slots, self.unwatched)
        if self.thread is None:  # nothing is followed any more, which is not a hang
            return Position(None, None, perf_counter_ns(), phases, 0, self.collectives, fetched)
        return Position(step, phase, since_ns, phases, self.watched, self.collectives, fetched)

    def _phase(self) -> str:
        top = self.timeline.top
        if top in MOVABLE and self.batches.seem_evaluated:
            top = EVAL
        return phase_name(OTHER if top in self.unwatched else top)

    def _follow_device(self) -> None:
        session, timeline = self.session, self.timeline
        if not session.device.timing:
            timeline.device = None
        elif timeline.device is None:
            timeline.device = DeviceSteps(session.device, session.writer, timeline)
