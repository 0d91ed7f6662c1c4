"""The functions that a training script calls. Only `init` raises; the rest warn and carry on."""

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from threading import get_ident
from time import perf_counter_ns as clock
from types import TracebackType
from typing import Any, TypeVar, cast

import torch

import traceml
from traceml.errors import TraceMLError
from traceml.recorder import process
from traceml.recorder.errors import advise
from traceml.recorder.events import ALWAYS, BLOCK_END, METRIC, PHASE
from traceml.recorder.events import log as _log
from traceml.recorder.hooks import exits
from traceml.recorder.hooks.choice import HOOKABLE
from traceml.recorder.hooks.iterables import TimedIterable, TimedIterator
from traceml.recorder.hooks.wrapping import disguise, drop_frame, hide_from_compiler, is_compiling
from traceml.recorder.session import Session
from traceml.recorder.switches import is_disabled

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])
_MODES = ("auto", "selective", "manual")
_UNCOUNTED = (None, None, False)


def init(
    mode: str = "auto",
    run_dir: str | os.PathLike[str] | None = None,
    tags: Mapping[str, object] | None = None,
    *,
    phases: Iterable[str] | None = None,
) -> None:
    """Start recording this process. A second call only adds its tags.

    `auto` finds steps and phases by itself, `selective` hooks only `phases`, and `manual` hooks
    nothing. Under `traceml run`, the launcher chooses the run directory.
    """
    if is_disabled():
        return
    chosen = _checked_phases(mode, phases)
    if not isinstance(run_dir, str | os.PathLike | None):
        raise TraceMLError(f"run_dir must be a path, not {run_dir!r}.")
    if run_dir and "://" in str(run_dir):
        raise TraceMLError(f"run_dir is a URL: {run_dir}. Record to a folder and copy it there.")
    if run_dir and os.path.isfile(run_dir):
        raise TraceMLError(f"run_dir is a file: {os.fspath(run_dir)}. Name a folder.")
    if not isinstance(tags, Mapping | None):
        raise TraceMLError(f'tags must be a dict, such as {{"lr": 0.1}}, not {tags!r}.')

    recording = process.current() or process.start(mode, chosen)
    recording.tag(tags or {})
    if recording.is_stopped and recording.mode != "watch":
        return  # in a loader's worker, or after an error of ours
    recording.adopt_thread()
    if recording.mode not in (mode, "watch") or (
        recording.mode == mode == "selective" and recording.phases != chosen
    ):
        if recording.initialized or recording.position().step:
            advise(f"Recording has begun in {recording.mode} mode, and init() cannot change it.")
        else:
            recording.hook(mode, chosen)
    recording.initialized = True
    if run_dir:
        _choose_dir(recording, os.path.abspath(os.path.expanduser(run_dir)))
    if not exits.is_importing_main():
        recording.start_writing()


def _checked_phases(mode: str, phases: Iterable[str] | None) -> tuple[str, ...]:
    if mode not in _MODES:
        raise TraceMLError(f"Unknown mode {mode!r}. Use one of: {', '.join(_MODES)}.")
    if mode != "selective":
        if phases is not None:
            raise TraceMLError(f'phases is for mode="selective", and the mode is "{mode}".')
        return ()
    single = isinstance(phases, str) or not isinstance(phases, Iterable | None)
    chosen = (cast(str, phases),) if single else tuple(phases or ())
    if not chosen or any(name not in HOOKABLE for name in chosen):
        raise TraceMLError(
            f'mode="selective" needs phases to hook, such as phases=["input"], and got {phases!r}. '
            f"Choose from: {', '.join(HOOKABLE)}."
        )
    return chosen


def _choose_dir(recording: Session, path: str) -> None:
    launched = os.environ.get("TRACEML_RUN_DIR") if "_TRACEML_LAUNCH" in os.environ else None
    if not launched and not recording.writer.has_started:
        recording.chosen_dir = path
        return
    in_use = launched or recording.chosen_dir or recording.run_dir or "the default folder"
    if os.path.abspath(in_use) != path:
        fix = "Pass --run-dir to traceml run" if launched else "Call traceml.finish() first"
        advise(f"Recording into {in_use}, not {path}. {fix} to change that.")


def finish() -> None:
    """End the recording and seal its files. This also happens when the process exits."""
    if (recording := process.current()) and (error := sys.exc_info()[1]):
        recording.suspect(error)  # as in `finally: traceml.finish()`
    process.finish()


class _Block:
    """A context manager that is also a decorator."""

    __slots__ = ()

    def __enter__(self) -> None: ...

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

    def __call__(self, function: _F) -> _F:
        if not callable(function):  # it is the argument of a function that would never run
            raise TraceMLError('A decorator needs its brackets: @trace_step() or @phase("name").')

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            try:
                with self._again():
                    return function(*args, **kwargs)
            except BaseException as error:
                drop_frame(error)
                raise

        wrapped = disguise(wrapper, function)
        vars(wrapped).update(getattr(function, "__dict__", {}))
        return cast(_F, wrapped)

    def _again(self) -> "_Block":
        return self


@hide_from_compiler
class _Step(_Block):
    """It has no __init__, because a call from C into Python costs as much as all the rest."""

    __slots__ = ("given", "is_open")
    given: tuple[Any, Any, Any]  # the model, samples and tokens
    is_open: bool

    def __enter__(self) -> None:
        self.is_open = False
        is_followed = _log.block_thread == get_ident() or _begin_block(self.given[0])
        if is_followed and not _log.in_block:  # nested blocks make one step
            self.is_open = _log.in_block = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.is_open:
            self.is_open = _log.in_block = False
            _, samples, tokens = self.given
            if samples is None and tokens is None and error is None:
                ending: tuple[int | None, int | None, bool] = _UNCOUNTED
            else:
                _note_error(error)
                ending = _count("samples", samples), _count("tokens", tokens), error is not None
            _log.add((BLOCK_END, ending, clock()))

    def _again(self) -> _Block:
        return trace_step(*self.given)


def _begin_block(model: Any) -> bool:
    recording = process.ensure()
    try:
        return recording is not None and recording.begin_block(model)
    except Exception as bug:  # noqa: BLE001
        _log.owner.give_up(bug)
        return False


def _note_error(error: BaseException | None) -> None:
    if isinstance(error, Exception | KeyboardInterrupt) and not isinstance(error, StopIteration):
        try:
            _log.owner.saw_error(error)
        except Exception as bug:  # noqa: BLE001
            _log.owner.give_up(bug)


def _count(name: str, value: Any) -> int | None:
    if value is None or type(value) is int:
        return value
    if getattr(value, "is_cpu", True):  # reading a GPU's tensor would wait for the GPU
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return int(operator.pos(value))
    advise(f"trace_step({name}=...) takes a number that is on the host, so this one is left out.")
    return None


def trace_step(model: Any = None, samples: int | None = None, tokens: int | None = None) -> _Block:
    """Mark a training step, which ends when the block exits. It starts recording if need be."""
    if is_compiling():
        return cast(_Block, contextlib.nullcontext())
    block = _Step()
    block.given = model, samples, tokens
    return block


@hide_from_compiler
class _Phase(_Block):
    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        if not (isinstance(name, str) and name):
            advise('phase() takes a name, as in phase("augment"), so this one counts as other.')
            name = "other"
        self._name = name

    def __enter__(self) -> None:
        if _log.listening.get(ALWAYS) == get_ident():
            _log.add((PHASE, self._name, clock()))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _log.listening.get(ALWAYS) == get_ident():
            _note_error(error)
            _log.add((-PHASE, self._name, clock()))

    def _again(self) -> _Block:
        return _Phase(self._name)


def phase(name: str) -> _Block:
    """Count a block or a function as a built-in phase, or as a phase of your own."""
    if is_compiling():
        return cast(_Block, contextlib.nullcontext())
    return _Phase(name)


def log(numbers: Mapping[str, Any] | None = None, /, **named: Any) -> None:
    """Record numbers for this step. A tensor on a GPU is read later, without waiting for it."""
    if not is_compiling():
        _log_numbers(numbers, named)


@hide_from_compiler
def _log_numbers(numbers: Any, named: dict[str, Any]) -> None:
    recording = process.current()
    if recording is None or recording.is_stopped:
        return
    if isinstance(numbers, Mapping):
        named = {**numbers, **named}
    elif numbers is not None:
        advise("log() takes names and numbers, as in log(loss=0.3).")
    for name, value in named.items():
        try:
            _log_number(recording, str(name), value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            advise(f"log() takes single numbers, so {name!r} is left out.")
        except Exception as bug:  # noqa: BLE001
            recording.give_up(bug)


def _log_number(recording: Session, name: str, value: Any) -> None:
    here = _log.listening.get(ALWAYS) == get_ident()
    if not isinstance(value, torch.Tensor):
        number: Any = float(operator.pos(value))  # not a string, even one of digits
    elif value.numel() != 1 or value.is_complex():
        raise TypeError
    elif value.is_cpu and not hasattr(value, "to_local"):
        number = float(value.item())
    elif not here or (number := recording.read_later(value)) is None:
        return
    (_log.add if here else _log.events.extend)((METRIC, (name, number, _log.in_block), 0))


def trace_input(iterable: Iterable[_T]) -> Iterable[_T]:
    """Time the wait for each item as `input`. It starts recording if need be."""
    if is_disabled():
        return iterable
    if not isinstance(iterable, Iterator):
        return TimedIterable(iterable, process.ensure)
    process.ensure()
    return TimedIterator(iterable, id(iterable))


def trace_model_instance(model: _T) -> _T:
    """Record time and memory for each layer of `model`, and return it unchanged."""
    if not isinstance(model, torch.nn.Module):
        raise TraceMLError(
            f"trace_model_instance() takes a torch.nn.Module, not {type(model).__name__}. "
            "For a class, write @traceml.trace_model() above it."
        )
    if (recording := process.ensure()) and not recording.is_stopped:
        recording.start_deep(everything=False).watch(model)
    return cast(_T, model)


def trace_model(model_class: Any = None) -> Any:
    """Decorate a subclass of `nn.Module`, to call `trace_model_instance` on each new instance."""

    def decorate(cls: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
            raise TraceMLError(
                "@trace_model() goes above a subclass of torch.nn.Module. For a model that is "
                "already built, call traceml.trace_model_instance(model)."
            )
        build = cls.__init__  # type: ignore[misc]

        @functools.wraps(build)
        def build_and_trace(self: Any, /, *args: Any, **kwargs: Any) -> None:
            build(self, *args, **kwargs)
            trace_model_instance(self)

        cls.__init__ = build_and_trace  # type: ignore[misc]
        return cls

    return decorate if model_class is None else decorate(model_class)


# The compiler cannot follow the package's lazy imports, should it be the first to use a name.
vars(traceml).update(log=log, phase=phase, trace_step=trace_step)
