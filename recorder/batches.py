"""Tells the batches that are trained on from those of a validation loop.

A forward without gradients may be validation, or a teacher's pass over a batch that is about to be
trained on. Its time is held until the job shows which, by training or by moving to the next batch.
"""

import weakref
from typing import Any

import torch

from traceml.recorder.patches import hide_from_compiler
from traceml.recorder.timeline import EVAL, HELD, KEPT, MOVABLE, RESTORE, Moves, Timeline

_KEEP: Moves = tuple(zip(MOVABLE, KEPT, strict=True))
_HOLD: Moves = tuple(zip(MOVABLE, HELD, strict=True))
_KEEP_HELD: Moves = tuple(zip(HELD, KEPT, strict=True))
_EVALUATE_HELD: Moves = tuple((slot, EVAL) for slot in HELD)
_RESTORE_KEPT = RESTORE[: len(KEPT)]
# More loaders than this are not being read side by side; they are being made anew for each batch.
MAX_SOURCES = 16


@hide_from_compiler
class Batches:
    """A source is the id of whatever batches come from."""

    def __init__(self, timeline: Timeline) -> None:
        self.validating = False  # a source was asked again before its batch was trained on
        self.trained_sources: list[int] = []
        self.total = 0  # training batches in finished steps
        # Fetched in this step: known not to be validation, and still open to doubt.
        self.count = self.samples = self.open_count = self.open_samples = 0
        self.epoch_start = self.open_epoch_start = False
        self._timeline = timeline
        self._sources: list[int] = []  # of batches that have been fetched and not yet trained on
        self._holding = False
        self._awaits_backward = False
        self._had_backward = False
        self._trains_in_train_mode = False
        # The model of the last held forward, if it was in eval mode, and its input.
        self._evaluated: weakref.ref[Any] | None = None
        self._evaluated_input: weakref.ref[Any] | None = None

    def fetching(self, source: int) -> None:
        sources = self._sources
        self._awaits_backward = False
        if self._holding:
            if source in sources:
                self._timeline.move(_HOLD)
                self._evaluate()
                self.validating = True
            elif self.validating or not sources or self._switched_back():
                self._evaluate()
                self._start_afresh()
            # Otherwise a teacher has read one loader's batch, and another's is to join it.
        elif not sources or (
            not self.validating and source not in sources and sources[-1] in self.trained_sources
        ):
            self._start_afresh()
        if source not in sources and len(sources) < MAX_SOURCES:
            sources.append(source)

    def fetched(self, exhausted: bool) -> None:
        if self.validating:
            self._hold()
            if exhausted:
                self._evaluate()
                self._start_afresh()
        elif exhausted and not self.open_count and not self._holding:
            self._start_afresh()

    def forwarding(self, model: Any, args: tuple[Any, ...]) -> bool:
        """Note a forward that is about to run. Returns whether it is in doubt."""
        if torch.is_grad_enabled() and (model.training or not self._trains_in_train_mode):
            self._trains_in_train_mode = model.training
            self.train(args)
            self._awaits_backward = True
            return False
        if self._awaits_backward:
            return False
        if not self._holding and not self._sources:
            self._keep()
        self._evaluated = None if model.training else weakref.ref(model)
        is_tensor = args and isinstance(args[0], torch.Tensor)
        self._evaluated_input = weakref.ref(args[0]) if is_tensor else None
        return True

    def forwarded(self, in_doubt: bool) -> None:
        if in_doubt or self._holding:
            self._hold()

    def backward(self) -> None:
        self.train(())
        self._awaits_backward = False
        self._had_backward = True

    def train(self, args: tuple[Any, ...]) -> None:
        """Whatever has been fetched is being trained on."""
        if self._holding:
            seen = self._evaluated_input and self._evaluated_input()
            same_batch = (self._sources and not self.validating) or (args and args[0] is seen)
            if not same_batch and self._switched_back():
                self._evaluate()
                self._sources.clear()
            else:
                self._timeline.move(_KEEP_HELD)
                self._holding = False
        if self._sources:
            self.trained_sources, self._sources = self._sources, []
        self.validating = False

    def end_step(self) -> tuple[int, int, bool]:
        """Empty the scratch slots. Returns batches, samples and whether an epoch began."""
        if self._holding and (self.validating or (self._had_backward and self._evaluated)):
            self._evaluate()
        self._timeline.move(RESTORE if self._holding else _RESTORE_KEPT)
        if self._sources:
            if not self.trained_sources and not self.validating:
                self.trained_sources = self._sources
            self._sources = []
        count = self.count + self.open_count
        found = count, self.samples + self.open_samples, self.epoch_start or self.open_epoch_start
        self.total += count
        self.count = self.samples = self.open_count = self.open_samples = 0
        self.epoch_start = self.open_epoch_start = self.validating = False
        self._holding = self._awaits_backward = self._had_backward = False
        return found

    def _switched_back(self) -> bool:
        """Whether the model went from eval() to train(), which a frozen teacher never does."""
        model = self._evaluated() if self._evaluated else None
        return model is not None and model.training

    def _hold(self) -> None:
        self._timeline.move(_HOLD)
        self._holding = True

    def _evaluate(self) -> None:
        self._timeline.move(_EVALUATE_HELD)
        self.open_count = self.open_samples = 0
        self.open_epoch_start = self._holding = False
        self._evaluated = None

    def _keep(self) -> None:
        self._timeline.move(_KEEP)
        if self.open_count or self.open_epoch_start:
            self.count += self.open_count
            self.samples += self.open_samples
            self.epoch_start |= self.open_epoch_start
            self.open_count = self.open_samples = 0
            self.open_epoch_start = False

    def _start_afresh(self) -> None:
        self._keep()
        self._sources.clear()
        self.validating = False
