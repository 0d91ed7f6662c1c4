"""One recording, from its start to its end. A process has one at a time."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, cast

from traceml.format.layout import Failure
from traceml.format.schema import PHASES
from traceml.recorder import collectives, exits, fetches, forward, pauses, updates
from traceml.recorder.device import Device
from traceml.recorder.identity import group_size
from traceml.recorder.loop import Loop
from traceml.recorder.patches import ALWAYS, hide_from_compiler, listeners
from traceml.recorder.placement import has_launch_recorded
from traceml.recorder.timeline import OTHER, SLOTS
from traceml.recorder.writer import Writer

if TYPE_CHECKING:
    from traceml.recorder.deep import Deep

HOOKABLE = tuple(phase for phase in PHASES if phase != "other")
# Hooks that a phase cannot do without. Their own time counts as `other` unless it was asked for.
_NEEDS = {"eval": ("input", "forward", "backward"), "sync": ("backward",)}
_INSTALL: dict[str, Callable[[], None]] = {
    "input": fetches.hook_loaders,
    "backward": updates.hook_backward,
    "optimizer": updates.hook_optimizers,
    "sync": collectives.hook_collectives,
    "checkpoint": pauses.hook_saves,
    "compile": pauses.hook_compiler,
    "gc": pauses.hook_collector,
}
# What a process says before it trains is a few settings and notes.
MAX_EARLY_CALLS = 1_000


class _WriterToBe:
    """Stands in for the writer, so that a process that never trains leaves no file."""

    def __init__(self) -> None:
        self.calls: deque[tuple[str, tuple[Any, ...]]] = deque(maxlen=MAX_EARLY_CALLS)
        self.writer: Writer | None = None

    def __getattr__(self, name: str) -> Any:
        if self.writer is not None:
            return getattr(self.writer, name)
        return lambda *args: self.calls.append((name, args))


@hide_from_compiler
class Session:
    def __init__(self, forked: bool = False) -> None:
        self.mode = "manual"
        self.phases: tuple[str, ...] = ()
        self.tags: dict[str, str] = {}
        self.chosen_dir: str | Path | None = None
        self.initialized = False  # by traceml.init(), and not merely started for want of it
        self.is_writing = False
        self.is_the_job = False  # the very process that `traceml run` started, and no agent
        self._forked = forked
        self._stand_in = _WriterToBe()
        self.writer = cast(Writer, self._stand_in)
        self.device = Device(self.writer)
        self.deep: Deep | None = None
        self.suspected: tuple[int, Failure] | None = None
        self.loop = Loop(self)

    @property
    def run_dir(self) -> Path | None:
        """A live view's thread may ask at any time, also while the writer is being made."""
        writer = self._stand_in.writer
        return writer.run_dir if writer is not None else None

    def note(self, sentence: str) -> None:
        self.writer.note(sentence)

    def tag(self, tags: Mapping[str, object]) -> None:
        self.tags |= {name: str(value) for name, value in tags.items()}
        self.writer.describe({f"tag.{name}": value for name, value in self.tags.items()})

    def hook(self, mode: str, phases: Iterable[str] = ()) -> None:
        """Listen to the hooks that `mode` asks for, and to no others."""
        self.mode, self.phases = mode, HOOKABLE if mode == "auto" else tuple(phases)
        self.writer.source = mode
        hooks = {*self.phases, *(need for name in self.phases for need in _NEEDS.get(name, ()))}
        if mode == "selective":
            hooks |= {"optimizer", "compile"} if "forward" in hooks else {"optimizer"}
        loop = self.loop
        _stop_listening()
        loop.watched = sum(1 << slot for slot in {OTHER, *(SLOTS[name] for name in self.phases)})
        inferred = {"eval"} if "forward" in hooks else set()
        loop.unwatched = tuple(SLOTS[name] for name in (hooks | inferred) - set(self.phases))
        for name in hooks & _INSTALL.keys():
            _INSTALL[name]()
        if mode != "manual":
            from traceml.integrations._hooks import hook_frameworks  # which builds on this module

            hook_frameworks()
        listeners.update(dict.fromkeys([*hooks, ALWAYS], loop))
        if "forward" in hooks:
            forward.start()

    def start_writing(self) -> None:
        if self.is_writing:
            return
        self.is_writing = True
        position = None if self.mode == "watch" else self.loop.position
        self.writer = self._stand_in.writer = Writer(self.chosen_dir, self.mode, position)
        if self.loop.thread is not None:
            self.writer.thread_id = self.loop.thread
        for name, args in self._stand_in.calls:
            getattr(self.writer, name)(*args)
        self._stand_in.calls.clear()
        exits.call_at_exit(finish)
        if self._forked or exits.is_child():
            exits.call_at_child_exit(finish)

    def start_writing_if_likely_rank(self) -> None:
        """A child process that fetches or runs a model may be only a helper. Its backward tells."""
        if not (self._forked or exits.is_child()) or group_size() > 1:
            self.start_writing()

    def take_steps(self) -> None:
        """Have a framework's callback end steps, instead of the optimizer."""
        self.loop.has_framework = True
        self.loop.safely(self._follow_this_thread)

    def release_steps(self) -> None:
        self.loop.has_framework = False

    def end_step(self, global_step: int) -> None:
        """End a framework's step, unless the script's own `trace_step` does that."""
        loop = self.loop
        loop.global_step = global_step
        if not loop.has_blocks and loop.thread == get_ident():
            if loop.step is None:  # in manual mode, nothing has marked its start
                loop.safely(loop.begin)
            loop.safely(loop.end_step)

    def flush(self) -> None:
        loop = self.loop
        if loop.thread == get_ident():
            # A thread that asks for its own summary does not hang, however long it has paused.
            loop.safely(loop.timeline.enter, loop.timeline.top)
            self.device.poll()
        if self.is_writing:
            self.writer.flush()

    def suspect(self, error: BaseException) -> None:
        """Remember an exception that is in flight at the end, and may yet be caught."""
        if failure := self.loop.safely(self.loop.describe_failure, error):
            self.suspected = id(error), failure

    def close(self, error: BaseException | None) -> None:
        loop = self.loop
        if error is not None and (self.is_writing or self._would_have_trained()):
            self.start_writing()
            if failure := loop.safely(loop.describe_failure, error):
                self.writer.fail(failure)
                if failure.step == loop.step:
                    loop.safely(loop.end_step, None, None, True)
        elif loop.turns.waiting:
            loop.safely(loop.end_step_by_optimizer)
        elif loop.step == 0 and loop.thread is not None and not loop.has_blocks:
            self.note(
                "No step was seen to end. If the script updates its weights without a torch.optim "
                "optimizer, or in manual mode, put each step in `with traceml.trace_step():`."
            )
        loop.stop()
        _stop_listening()
        self.device.close()
        if self.deep is not None:
            loop.safely(self.deep.close)
        if self.is_writing:
            self.writer.close()

    def _would_have_trained(self) -> bool:
        """Whether a process that fails during start-up is a rank, not its helper or its parent."""
        if self.loop.thread is None:
            return False  # a rank's forked helper, which has inherited the process group
        if group_size() > 1:
            return True
        return self.is_the_job and ("RANK" in os.environ or not has_launch_recorded())

    def _follow_this_thread(self) -> None:
        loop = self.loop
        if loop.thread != get_ident():
            loop.adopt_thread()
        if loop.step is None and loop.thread == get_ident() and "input" not in listeners:
            loop.begin()


_current: Session | None = None
_last: Session | None = None
# A forked child keeps its parent's recording, so that none of its finalizers runs there.
_inherited: list[Session] = []


def _stop_listening() -> None:
    listeners.clear()
    forward.stop_looking()
    pauses.unhook_collector()


def is_disabled() -> bool:
    return os.environ.get("TRACEML_DISABLED", "").lower() not in ("", "0", "false", "no", "off")


def current() -> Session | None:
    return _current


def last() -> Session | None:
    """The recording under way, or else the one that ended last."""
    return _current if _current and (_current.is_writing or not _last) else _last


def start(mode: str = "auto", phases: Iterable[str] = (), forked: bool = False) -> Session:
    """Start listening. The launcher's `watch` and `deep` apply whatever the script asks for."""
    global _current
    session = _current = Session(forked)
    launched_as = os.environ.get("_TRACEML_MODE")
    session.tag(json.loads(os.environ.get("_TRACEML_TAGS") or "{}"))
    if launched_as == "watch":
        session.mode = "watch"
        session.loop.stop()
        return session
    session.loop.safely(session.hook, mode, phases)
    exits.call_at_exit(finish)
    if launched_as == "deep":
        from traceml.recorder.deep import Deep

        session.deep = Deep(session.writer, session.device, everything=True)
    return session


def ensure() -> Session | None:
    """The recording, started if need be. None if nothing is to be timed."""
    session = _current or (None if is_disabled() else start())
    return None if session is None or session.mode == "watch" else session


def attach(is_the_job: bool = False) -> None:
    """Record a process under `traceml run`. One that never trains leaves no file."""
    if _current is None and not is_disabled():
        session = start()
        session.is_the_job = is_the_job
        if session.mode == "watch":
            session.start_writing()


def flush() -> None:
    """Return once every finished step can be read."""
    if _current is not None:
        _current.flush()


def finish(error: BaseException | None = None) -> None:
    global _current, _last
    session, _current = _current, None
    if session is not None:
        session.loop.safely(session.close, error)
        _last = session if session.is_writing else _last
    elif _last is not None and _last.suspected and _last.suspected[0] == id(error):
        _last.writer.fail(_last.suspected[1])


def _after_fork() -> None:
    """The child may be a rank, a loader's worker or a helper, so it listens and writes nothing."""
    global _current, _last
    parent, _current, _last = _current, None, None
    if parent is None:
        return
    _inherited.append(parent)
    # What a loader forks is its worker, and what a rank forks is no new rank.
    is_helper = parent.loop.fetching or parent.loop.thread is None or group_size() > 1
    parent.loop.stop()
    _stop_listening()
    if parent.deep is not None:
        parent.deep.stop()
    if is_helper:
        _current = Session(forked=True)
        _current.loop.stop()
    else:
        child = start(parent.mode, parent.phases, forked=True)
        child.chosen_dir = parent.run_dir or parent.chosen_dir
        child.tag(parent.tags)


os.register_at_fork(after_in_child=_after_fork)
