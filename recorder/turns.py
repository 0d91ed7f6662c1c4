"""Decides which optimizer ends a step, where several take turns on one batch as in a GAN."""

import weakref
from typing import Any

from traceml.recorder.patches import hide_from_compiler


@hide_from_compiler
class Turns:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.fetched = False  # since an optimizer last stepped
        # Those that have stepped and left the step open for a later one, which may not come.
        self.waiting: set[int] = set()
        self.known: dict[int, bool] = {}  # whether each, by id, is followed by another
        self._last: int | None = None
        self._newcomer: int | None = None

    def is_overdue(self, optimizer: Any) -> bool:
        """Whether it is about to step a second time in the open step."""
        return id(optimizer) in self.waiting or id(optimizer) == self._newcomer

    def ends_step(self, optimizer: Any) -> bool:
        """Note that `optimizer` has stepped."""
        key = id(optimizer)
        last, fetched = self._last, self.fetched
        self._last, self._newcomer, self.fetched = key, None, False
        if key not in self.known:
            self.known[key] = False
            self.optimizers[key] = optimizer
            weakref.finalize(optimizer, self.known.pop, key, None).atexit = False
            if last != key and last in self.known and not fetched:
                self.known[last] = True
                if not self.waiting:
                    # The one before it has ended this batch's step already.
                    self._newcomer = key
                    return False
        if self.known[key]:
            self.waiting.add(key)
            return False
        return True
