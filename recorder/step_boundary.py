"""Decides where steps end: at `trace_step`, else where a framework says, else at an update.

The fold reports what happened, and each method returns whether the open step ends there.
"""

from dataclasses import dataclass, field

# A job that makes optimizers or graphs without end has only its latest remembered.
MAX_REMEMBERED = 4096


@dataclass(slots=True)
class StepBoundary:
    has_blocks: bool = False
    has_framework: bool = False
    # By optimizer: whether another takes its turn on the same batch, as in a GAN.
    _is_followed: dict[int, bool] = field(default_factory=dict)
    # Those that have updated and left the step open for a later one, which may not come.
    _waiting: set[int] = field(default_factory=set)
    _last: int | None = None
    _fetched: bool = False  # since the last update
    # One whose first update came just after another's had ended that batch's step.
    _latecomer: int | None = None
    _updated_in_backward: bool = False
    _capturing: int | None = None
    _holds_update: dict[int, bool] = field(default_factory=dict)  # by CUDA graph

    @property
    def follows_updates(self) -> bool:
        return not (self.has_blocks or self.has_framework)

    def before_fetch(self) -> bool:
        """A new batch ends a step that was waiting for a second optimizer."""
        self._fetched = True
        return bool(self._waiting) and self.follows_updates

    def before_update(self, optimizer: int) -> bool:
        """So does an optimizer that is about to update a second time."""
        is_repeat = optimizer in self._waiting or optimizer == self._latecomer
        return is_repeat and self.follows_updates

    def after_update(self, optimizer: int, in_backward: bool) -> bool:
        if self._capturing is not None:
            self._holds_update[self._capturing] = True
        if not self.follows_updates:
            return False
        if in_backward:  # one optimizer for each parameter, run by its gradient's hook
            self._updated_in_backward = True
            return False
        last, fetched = self._last, self._fetched
        self._last, self._latecomer, self._fetched = optimizer, None, False
        if optimizer not in self._is_followed:
            takes_turns = last in self._is_followed and not fetched
            _remember(self._is_followed, optimizer)
            if takes_turns and last is not None:
                self._is_followed[last] = True
                if not self._waiting:
                    self._latecomer = optimizer
                    return False
        if self._is_followed[optimizer] and len(self._waiting) < MAX_REMEMBERED:
            self._waiting.add(optimizer)
            return False
        return True

    def after_backward(self) -> bool:
        updated, self._updated_in_backward = self._updated_in_backward, False
        return updated

    def after_replay(self, graph: int) -> bool:
        """A replay runs none of the job's Python, so it ends a step if its capture did."""
        return self._holds_update.get(graph, False) and self.follows_updates

    def at_end(self) -> bool:
        return bool(self._waiting) and self.follows_updates

    def capture(self, graph: int | None) -> None:
        self._capturing = graph
        if graph is not None:
            _remember(self._holds_update, graph)

    def forget(self, optimizer: int) -> None:
        """Another optimizer may get its id."""
        self._is_followed.pop(optimizer, None)

    def step_ended(self) -> None:
        self._waiting.clear()


def _remember(table: dict[int, bool], key: int) -> None:
    if len(table) >= MAX_REMEMBERED:
        del table[next(iter(table))]
    table[key] = False
