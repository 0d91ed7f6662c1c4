"""What the job's threads hand to the writer's. It takes no lock: the GIL makes each step atomic."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from traceml.format.journal import KINDS
from traceml.format.layout import Failure
from traceml.recorder.masking import mask, mask_tag

Row = tuple[Any, ...]

# Rows of one kind that may wait: 25 s at 2,000 steps a second, and at most about 25 MB.
MOST_ROWS = 50_000
_MOST_LONG_ROWS = dict.fromkeys(("stacks", "system", "events"), 5000)
# From here on the writer is woken, and does not wait for its next turn.
_MANY_ROWS = 4096
_MOST_NOTES = 32
_MOST_SETTINGS = 1024
_MOST_CHARACTERS = 4000


class Inbox:
    def __init__(self, first_step: Callable[[], None], crowded: Callable[[bool], None]) -> None:
        """`crowded` is told whether rows are being dropped. Both run on the caller's thread."""
        self.rows: dict[str, deque[Row]] = {kind: deque() for kind in KINDS if kind != "heartbeat"}
        self.settings: dict[str, str] = {}
        self.notes: dict[str, str] = {}  # each as it was given, and as it is stored
        self.failure: Failure | None = None
        self.dropped_rows = 0
        self.has_steps = False
        self._first_step = first_step
        self._crowded = crowded
        self._steps = self.rows["steps"]
        self._few_steps = 0  # so that the first step takes the long way

    def add_step(self, row: Row) -> None:
        """A finished step. traceml.format.columns lists its values."""
        if len(self._steps) < self._few_steps:
            self._steps.append(row)
            return
        if not self.has_steps:
            self._first_step()
            self._few_steps, self.has_steps = _MANY_ROWS, True
        self.add("steps", row)

    def add(self, table: str, row: Row) -> None:
        """A row with the columns of `table`, less `attempt` and `rank`, or a `device` row."""
        rows = self.rows[table]
        waiting, most = len(rows), _MOST_LONG_ROWS.get(table, MOST_ROWS)
        if waiting < most:
            rows.append(row)
        else:
            self.dropped_rows += 1
        if waiting in (_MANY_ROWS, most):
            self._crowded(waiting == most)

    def event(
        self,
        kind: str,
        step: int | None,
        phase: str | None,
        location: str | None = None,
        layer: str | None = None,
        detail: str | None = None,
    ) -> None:
        detail = detail and _storable(detail)
        self.add("events", (step, time.time_ns() // 1000, kind, phase, location, layer, detail))

    def describe(self, settings: Mapping[str, object]) -> None:
        """Settings for the `environment` table. A key's last value wins; None is no value."""
        for key, value in settings.items():
            if value is None or (len(self.settings) >= _MOST_SETTINGS and key not in self.settings):
                continue
            text = str(value).lower() if isinstance(value, bool) else str(value)
            if key.startswith("tag."):
                text = mask_tag(key, text)
            text = text[:_MOST_CHARACTERS].encode(errors="replace").decode()
            if self.settings.get(key) != text:
                self.settings[key] = text
                self.add("environment", (key, text))

    def note(self, sentence: str) -> None:
        """A limit of the measurement, for the report. Repeating it costs next to nothing."""
        if sentence not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes[sentence] = _storable(sentence)

    def fail(self, failure: Failure) -> None:
        self.failure = dataclasses.replace(failure, message=_storable(failure.message))

    @property
    def is_crowded(self) -> bool:
        return any(len(rows) > _MANY_ROWS for rows in self.rows.values())

    def take(self) -> dict[str, list[Row]]:
        counts = {kind: len(rows) for kind, rows in self.rows.items() if rows}
        return {kind: [self.rows[kind].popleft() for _ in range(n)] for kind, n in counts.items()}


def _storable(text: str) -> str:
    # Cut after masking, or the start of a secret might no longer look like one.
    return mask(text[: 2 * _MOST_CHARACTERS])[:_MOST_CHARACTERS]
