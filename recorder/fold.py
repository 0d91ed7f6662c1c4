"""Folds the log into steps. It reads no clock and knows no torch, so it is a function of the log.

The time between two events goes to the innermost open phase, which makes the phases add up. The
same log with a GPU's times in it gives the same steps on that GPU's clock.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from traceml.format.schema import PHASES
from traceml.recorder import events as ev
from traceml.recorder.evaluation import (
    REACH,
    TRAINING_BACKWARD,
    TRAINING_FORWARD,
    Act,
    Span,
    Totals,
    validations,
)
from traceml.recorder.records import Metric, OwnPhase, Position, Record, Stamp, Step
from traceml.recorder.step_boundary import StepBoundary

# The slots of a step's totals: the phases, four counts, and then the user's own phases.
SLOTS = {name: slot for slot, name in enumerate(PHASES)}
INPUT, H2D, FORWARD, BACKWARD, SYNC, OPTIMIZER, CHECKPOINT, EVAL, COMPILE, GC, OTHER = range(11)
BATCHES, SAMPLES, EPOCH_STARTS, COLLECTIVES, FIRST_OWN = range(OTHER + 1, OTHER + 6)
# What validation is made of. A save or a collective in the middle of it stays what it is.
_EVALUATED = (INPUT, H2D, FORWARD, OTHER)
# Marking one of these ends start-up. Saving or compiling first does not.
_TRAINING = (INPUT, FORWARD, BACKWARD, OPTIMIZER, EVAL)

# Bounds, for names that are made from a counter, phases that are never left, and endless steps.
MAX_OWN_PHASES = 256
MAX_OPEN_CALLS = 1024
MAX_ACTS = 8 * REACH


def _bits(*slots: int) -> int:
    return sum(1 << slot for slot in slots)


# What is open is a set of bits: one for each phase, and two more so that loaders and optimizers
# that are inside others count once.
_FETCHING, _UPDATING = 1 << OTHER + 1, 1 << OTHER + 2
_ANY_PHASE = _bits(*range(OTHER))
_NOT_COMPUTE = _ANY_PHASE - _bits(FORWARD, BACKWARD, OPTIMIZER)
_NOT_UPDATE = _NOT_COMPUTE | _UPDATING
_NOT_INPUT = _ANY_PHASE - _bits(INPUT)


Handler = Callable[..., None]


@dataclass(slots=True)
class Fold:
    _now_ns: int
    step: int | None = None  # the open one; None during start-up
    sources: list[int | None] = field(default_factory=list)  # of the first batches trained on
    saw_compiler: bool = False
    _records: list[Record] = field(default_factory=list)
    _boundary: StepBoundary = field(default_factory=StepBoundary)
    _progress_ns: int = 0
    # The innermost phase, and all that is open. Each call on the stack has its kind and subject,
    # what to do at its end, and what these two were before it.
    _top: int = OTHER
    _open: int = 0
    _stack: list[tuple[int, Any, Handler | None, int, int]] = field(default_factory=list)
    # What is measured.
    _watched: int = _bits(OTHER)
    _unwatched: tuple[int, ...] = ()
    _own_slots: dict[str, int] = field(default_factory=dict)
    _counts_collectives: bool = False
    # Set until a model is seen. A compiled function hides it, and a forward of 0 would be false.
    _blind: int = 0
    # The job so far.
    _trained: int | None = None  # the model that was last trained, if in train mode
    _epoch: int | None = None
    _batches: int = 0
    _collectives: int = 0
    # The open step.
    _start_ns: int = 0
    _totals: Totals = field(default_factory=lambda: [0] * FIRST_OWN)
    _acts: list[Act] = field(default_factory=list)
    _infers: bool = False  # whether any of its acts may be validation
    _judged: int = 0  # how many of them have been, in a step that is too long to keep
    _validated: Totals = field(default_factory=lambda: [0] * FIRST_OWN)  # what that came to
    _had_backward: bool = False
    _is_fresh: bool = False  # nothing has been fetched or run since the last step ended
    _global_step: int | None = None

    def feed(self, events: list[Any]) -> list[Record]:
        """Go on with the next events of the log, however it is split. Returns what they finish."""
        stack, items = self._stack, iter(events)
        for kind, subject, ns in zip(items, items, items, strict=True):
            # A signal handler or the collector can get in between a hook's clock and its append.
            if ns > self._now_ns:
                self._totals[self._top] += ns - self._now_ns
                self._now_ns = ns
            if kind in _CALLS:
                phase, opens, part_of, on_enter, on_leave = _CALLS[kind]
                if self._open & part_of:
                    stack.append((-kind, subject, None, self._top, self._open))
                    continue
                stack.append((-kind, subject, on_leave, self._top, self._open))
                if on_enter is not None:
                    on_enter(self, subject)
                self._top = phase
                self._open |= opens
            elif kind in _OTHERS:
                _OTHERS[kind](self, subject)
            elif (stack and stack[-1][0] == kind) or self._unwind_to(kind):
                _, entered, on_leave, self._top, self._open = stack.pop()
                if on_leave is not None:
                    on_leave(self, entered, subject)
        del stack[:-MAX_OPEN_CALLS]
        self._progress_ns = _last_progress_ns(events) or self._progress_ns
        records, self._records = self._records, []
        return records

    def position(self, now_ns: int) -> Position:
        totals = self._totals[:]
        totals[self._top] += max(0, now_ns - self._now_ns)
        spans = self._spans(is_over=False)
        self._move_to_eval(totals, spans)
        return Position(
            self.step,
            self._phase(),
            max(0, now_ns - (self._progress_ns or self._now_ns)),
            self._phases(totals),
            self._watched & ~self._blind,
            self._collectives + totals[COLLECTIVES],
            self._batches + totals[BATCHES],
        )

    @property
    def is_idle(self) -> bool:
        """Whether no step has ended, and the training thread is in no phase."""
        return not (self.step or self._open)

    @property
    def saw_forward(self) -> bool:
        return not self._blind

    def _unwind_to(self, end: int) -> bool:
        """Drop what was left open inside a call, unless its beginning is not in the log."""
        for depth in reversed(range(len(self._stack))):
            if self._stack[depth][0] == end:
                del self._stack[depth + 1 :]
                return True
        return False

    # The beginnings and ends of calls.

    def _enter_fetch(self, source: int) -> None:
        if self._boundary.before_fetch():
            self._end_step()
        if self.step is None:
            self._begin()
        self._add_act(Act("fetch", self._totals[:], source))

    def _leave_fetch(self, source: int, outcome: int | str) -> None:
        if isinstance(outcome, int):
            self._totals[BATCHES] += 1
            self._totals[SAMPLES] += outcome
        elif outcome == ev.EXHAUSTED and self._acts and self._acts[-1].what == "fetch":
            self._acts[-1].what, self._acts[-1].after = "exhaust", self._totals[:]

    def _leave_iter(self, source: int, outcome: str | None) -> None:
        self._totals[EPOCH_STARTS] += outcome != ev.FAILED

    def _enter_model(self, subject: tuple[int, bool, bool]) -> None:
        model, training, gradients = subject
        if self.step is None:
            self._begin()
        self._blind = 0
        # Some jobs train in eval mode. Those that do not may validate with gradients on.
        if gradients and (training or self._trained is None):
            self._trained = model if training else None
            self._add_act(TRAINING_FORWARD)
            return
        last = self._acts[-1] if self._acts else TRAINING_BACKWARD
        if last.what == "infer" and not last.resumed:
            last.after, last.eval_mode = None, not training
            last.repeats = not training and model == self._trained
        elif last is not TRAINING_FORWARD:  # or its backward is to come, and this is in the loss
            self._add_act(Act("infer", self._totals[:], eval_mode=not training))
            self._infers = True

    def _leave_forward(self, subject: Any, outcome: str | None) -> None:
        if outcome is not None:
            self._fail()
        elif self._infers and self._acts[-1].what == "infer":
            self._acts[-1].after = self._totals[:]

    def _enter_backward(self, reduces: bool) -> None:
        if self.step is None:
            self._begin()
        self._add_act(TRAINING_BACKWARD)
        self._had_backward = True
        # Reentrant checkpointing nests backward passes, and DDP reduces once for all of them.
        if reduces and self._top != BACKWARD:
            self._totals[COLLECTIVES] += 1

    def _leave_backward(self, reduces: bool, outcome: str | None) -> None:
        if outcome is not None:
            self._fail()
        elif self._top != BACKWARD and self._boundary.after_backward():
            self._end_step()

    def _enter_update(self, optimizer: int) -> None:
        if self.step is None:
            self._begin()
        if self._boundary.before_update(optimizer):
            self._end_step()

    def _leave_update(self, optimizer: int, outcome: str | None) -> None:
        if outcome is not None:
            self._fail()
        elif self._boundary.after_update(optimizer, self._top == BACKWARD):
            self._end_step()

    def _enter_closure(self, _: None) -> None:
        self._open &= ~_bits(OPTIMIZER)  # Lightning runs the whole of training_step in one

    def _enter_replay(self, graph: int) -> None:
        self._enter_backward(False)

    def _leave_replay(self, graph: int, outcome: str | None) -> None:
        if self._boundary.after_replay(graph):
            self._end_step()

    def _enter_collective(self, _: None) -> None:
        self._totals[COLLECTIVES] += 1

    def _enter_compiler(self, _: None) -> None:
        self.saw_compiler = True

    def _fail(self) -> None:
        """With no block to say where it ends, a step whose training raised ends there."""
        if not (self._open or self._boundary.has_blocks or self._phase() == "eval"):
            self._end_step(error=True)

    # The script's own marks.

    def _enter_phase(self, name: str) -> None:
        slot = SLOTS.get(name, self._own_slots.get(name))
        if slot is None and len(self._own_slots) < MAX_OWN_PHASES:
            slot = self._own_slots[name] = len(self._totals)
            self._totals.append(0)
        if self.step is None and slot in _TRAINING:
            self._begin()
        self._stack.append((ev.PHASE, name, None, self._top, self._open))
        self._top = OTHER if slot is None else slot
        if self._top < OTHER:
            self._watch(name)
            self._open |= 1 << self._top
            self._blind &= ~(1 << self._top)

    def _leave_phase(self, name: str) -> None:
        stack = self._stack
        for depth in reversed(range(len(stack))):
            if stack[depth][:2] == (ev.PHASE, name):
                before = stack[depth][3:]
                # Phases inside it end with it. Calls go on: a generator that was suspended in a
                # phase may leave it during any later call.
                calls = [call for call in stack[depth:] if call[0] != ev.PHASE]
                stack[depth:] = [(*calls[0][:3], *before), *calls[1:]] if calls else []
                if not calls:
                    self._top, self._open = before
                return

    def _block(self, _: None) -> None:
        self._boundary.has_blocks = True
        if self.step is None:
            self._begin()

    def _metric(self, subject: tuple[str, Any, bool]) -> None:
        name, value, in_block = subject
        # Between an update and the next fetch, numbers are those of the step that has ended.
        step = (self.step or 0) - (self._is_fresh and not in_block)
        self._records.append(Metric(step, name, value))

    # Other moments and facts.

    def _gradients_done(self, _: None) -> None:
        if self._top == BACKWARD:
            self._top = SYNC

    def _resumed(self, same_input: bool) -> None:
        for act in self._acts[-REACH:][::-1]:
            if act.what == "infer":
                act.resumed, act.same_input = True, same_input
                return

    def _framework(self, takes_steps: bool) -> None:
        self._boundary.has_framework = takes_steps
        sees_fetches = self._watched & 1 << INPUT or INPUT in self._unwatched
        if takes_steps and self.step is None and not sees_fetches:
            self._begin()

    def _framework_step(self, number: int) -> None:
        if self._boundary.has_framework:
            self._global_step = number
            if not self._boundary.has_blocks:
                self._end_step()

    def _number_step(self, number: int) -> None:
        if not self._boundary.has_framework:
            self._global_step = number

    def _end(self, error: bool) -> None:
        if error or self._boundary.at_end():
            self._end_step(error=error)

    def _stamp(self, subject: Any) -> None:
        self._records.append(Stamp(subject, self.step, self._phase()))

    def _hooked(self, subject: tuple[tuple[str, ...], tuple[str, ...]]) -> None:
        measured, helping = subject
        self._watched = _bits(OTHER, *(SLOTS[name] for name in measured))
        self._unwatched = tuple(SLOTS[name] for name in helping)
        self._blind = ("forward" in (*measured, *helping)) << FORWARD
        self._counts_collectives = "sync" in measured

    def _watch(self, name: str) -> None:
        slot = SLOTS[name]
        self._watched |= 1 << slot
        if slot in self._unwatched:
            self._unwatched = tuple(other for other in self._unwatched if other != slot)

    # Steps.

    def _begin(self) -> None:
        self.step, self._start_ns = 0, self._now_ns
        self._totals = [total * (slot == COLLECTIVES) for slot, total in enumerate(self._totals)]

    def _add_act(self, act: Act) -> None:
        self._is_fresh = False
        if self._infers and (last := self._acts[-1]).what == "infer" and last.after is None:
            last.after = self._totals[:]  # a forward that runs a backward itself
        self._acts.append(act)
        if len(self._acts) >= MAX_ACTS:
            # Judge all but the newest, and keep as many before those as they may depend on.
            for span in self._spans(is_over=False):
                if span.act < MAX_ACTS - REACH:
                    _add_span(self._validated, span, self._totals)
            del self._acts[: MAX_ACTS - 2 * REACH]
            self._judged = REACH

    def _end_step(
        self, samples: int | None = None, tokens: int | None = None, error: bool = False
    ) -> None:
        step, totals = self.step, self._totals
        if step is None:
            return
        spans: list[Span] = []
        if self._infers:
            spans = self._spans(is_over=True)
            self._move_to_eval(totals, spans)
            self._validated = [0] * FIRST_OWN
        batches, epoch_start = totals[BATCHES], totals[EPOCH_STARTS] > 0
        if self._epoch is not None:
            self._epoch += epoch_start
        elif batches:
            self._epoch = 0
            validated = {source for span in spans for source in span.sources}
            fetched = [act.source for act in self._acts if act.what == "fetch"]
            self.sources = [source for source in fetched if source not in validated] or fetched
        for name, slot in self._own_slots.items() if self._own_slots else ():
            if totals[slot]:
                self._records.append(OwnPhase(step, name, totals[slot]))
        self._records.append(
            Step(
                step,
                self._start_ns,
                self._phases(totals),
                self._watched & ~self._blind,
                error,
                (totals[SAMPLES] or None) if samples is None else samples,
                tokens,
                self._global_step,
                self._epoch,
                epoch_start,
                batches if self._watched & 1 << INPUT else None,
                totals[COLLECTIVES] if self._counts_collectives else None,
            )
        )
        self.step, self._start_ns = step + 1, self._now_ns
        self._batches += batches
        self._collectives += totals[COLLECTIVES]
        self._totals, self._acts, self._judged = [0] * len(totals), [], 0
        self._infers = self._had_backward = False
        self._is_fresh, self._global_step = True, None
        self._boundary.step_ended()

    def _spans(self, is_over: bool) -> list[Span]:
        if not self._infers:
            return []
        spans = validations(self._acts, is_over=is_over, had_backward=self._had_backward)
        return [span for span in spans if span.act >= self._judged]

    def _move_to_eval(self, totals: Totals, spans: list[Span]) -> None:
        validated = self._validated[:]
        for span in spans:
            _add_span(validated, span, totals)
        for slot in (*_EVALUATED, BATCHES, SAMPLES, EPOCH_STARTS):
            totals[slot] -= validated[slot]
        totals[EVAL] += sum(validated[slot] for slot in _EVALUATED)

    def _phase(self) -> str:
        spans = self._spans(is_over=False)
        top = EVAL if spans and spans[-1].after is None and self._top in _EVALUATED else self._top
        return PHASES[OTHER if top in self._unwatched else min(top, OTHER)]

    def _phases(self, totals: Totals) -> list[int]:
        """The built-in phases. The user's own count as `other`, as do those not measured."""
        phases = totals[: OTHER + 1]
        if self._own_slots:
            phases[OTHER] += sum(totals[FIRST_OWN:])
        for slot in self._unwatched:
            phases[OTHER] += phases[slot]
            phases[slot] = 0
        return phases


# By kind of call: its phase, what it opens, what it is a mere part of if that is open, and what to
# do at its beginning and its end.
_CALLS: dict[int, tuple[int, int, int, Handler | None, Handler | None]] = {
    kind: (phase, _bits(phase) & _ANY_PHASE | also, part_of, enter, leave)
    for kind, phase, also, part_of, enter, leave in (
        (ev.FETCH, INPUT, _FETCHING, _NOT_INPUT | _FETCHING, Fold._enter_fetch, Fold._leave_fetch),
        (ev.ITER, INPUT, _FETCHING, _NOT_INPUT | _FETCHING, Fold._enter_fetch, Fold._leave_iter),
        (ev.MODEL, FORWARD, 0, _ANY_PHASE, Fold._enter_model, Fold._leave_forward),
        (ev.FUNCTION, FORWARD, 0, _ANY_PHASE, None, Fold._leave_forward),
        (ev.REPLAY, FORWARD, 0, _ANY_PHASE, Fold._enter_replay, Fold._leave_replay),
        (ev.BACKWARD, BACKWARD, 0, _NOT_COMPUTE, Fold._enter_backward, Fold._leave_backward),
        (ev.UPDATE, OPTIMIZER, _UPDATING, _NOT_UPDATE, Fold._enter_update, Fold._leave_update),
        (ev.CLOSURE, OTHER, 0, _ANY_PHASE - _bits(OPTIMIZER), Fold._enter_closure, None),
        (ev.COPY, H2D, 0, _NOT_INPUT - _bits(FORWARD), None, None),
        (ev.WAIT, SYNC, 0, _bits(COMPILE), None, None),
        (ev.COLLECTIVE, SYNC, 0, _bits(COMPILE), Fold._enter_collective, None),
        # A dataset that fills its cache, or the compiler filling its own, saves no checkpoint.
        (ev.SAVE, CHECKPOINT, 0, _bits(INPUT, COMPILE), None, None),
        (ev.COMPILE, COMPILE, 0, 0, Fold._enter_compiler, None),
        (ev.GC, GC, 0, 0, None, None),
    )
}
_OTHERS: dict[int, Handler] = {
    ev.PHASE: Fold._enter_phase,
    -ev.PHASE: Fold._leave_phase,
    ev.BLOCK: Fold._block,
    ev.BLOCK_END: lambda fold, ending: fold._end_step(*ending),
    ev.FRAMEWORK: Fold._framework,
    ev.FRAMEWORK_STEP: Fold._framework_step,
    ev.GLOBAL_STEP: Fold._number_step,
    ev.GRADIENTS_DONE: Fold._gradients_done,
    ev.RESUMED: Fold._resumed,
    ev.CAPTURE: lambda fold, graph: fold._boundary.capture(graph),
    ev.FREED: lambda fold, optimizer: fold._boundary.forget(optimizer),
    ev.HOOKED: Fold._hooked,
    ev.WATCHED: Fold._watch,
    ev.METRIC: Fold._metric,
    ev.STAMP: Fold._stamp,
    ev.END: Fold._end,
    **dict.fromkeys((ev.ALIVE, ev.MARK), lambda fold, subject: None),
}


def _last_progress_ns(events: list[Any]) -> int:
    """A job that spins collects garbage too, so that is no sign of life."""
    for at in reversed(range(0, len(events), ev.ITEMS_PER_EVENT)):
        if events[at + 2] and abs(events[at]) != ev.GC:
            return int(events[at + 2])
    return 0


def _add_span(validated: Totals, span: Span, now: Totals) -> None:
    after = span.after or now
    for slot in range(FIRST_OWN):
        validated[slot] += after[slot] - span.before[slot]
