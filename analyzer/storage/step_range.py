"""A range of steps, as `--steps` gives it."""

import re
from dataclasses import dataclass

from traceml.errors import TraceMLError


@dataclass(frozen=True)
class StepRange:
    """Steps from `start` up to, but not including, `stop`. None leaves that end open."""

    start: int | None = None
    stop: int | None = None

    @staticmethod
    def parse(text: str | None) -> "StepRange":
        if text is None:
            return StepRange()
        match = re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", text, re.ASCII)
        if match is None:
            raise TraceMLError(f"Steps are given as A:B, such as 100:500 or 100:, not {text!r}.")
        start, stop = (int(end) if end else None for end in match.groups())
        if stop is not None and stop <= (start or 0):
            raise TraceMLError(f"The range {text} holds no step: B must be greater than A.")
        return StepRange(start, stop)

    @property
    def condition(self) -> str:
        tests = [f"step >= {self.start}"] if self.start is not None else []
        tests += [f"step < {self.stop}"] if self.stop is not None else []
        return " and ".join(tests) or "true"
