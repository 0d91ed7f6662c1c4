"""What the writer's thread finds out by itself: system samples and settings."""

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

from traceml.format.columns import row_columns
from traceml.recorder import environment, forks, nvml
from traceml.recorder.system import System

# The first samples come sooner, so that a job of two seconds has a few.
_FIRST_GAP_S = 0.2
_GAP_S = 1.0
# Settings seldom change once training is under way.
_SETTINGS_EVERY = 5
_GIT_WAIT_S = 1.0
_MOST_SIZES = 256
_COLUMNS = row_columns("system")


class Context:
    def __init__(self, describe: Callable[[Mapping[str, object]], None], *, watch: bool) -> None:
        self._describe = describe
        self._watch = watch
        self._bindings = nvml.import_bindings() if watch else None
        self._wanted_uuid: str | None = None
        self._gpu_uuid: str | None = None
        self._gpu: nvml.Gpu | None = None
        self._system: System | None = None
        self._git: environment.GitStatus | None = None
        self._changing = environment.ChangingSettings()
        self._samples = 0
        self._sampled_at = 0.0
        self._sizes: deque[tuple[int, int]] = deque(maxlen=_MOST_SIZES)
        self.due = 0.0  # on the monotonic clock

    def use_gpu(self, uuid: str) -> None:
        self._wanted_uuid = uuid
        self._bindings = nvml.import_bindings()

    def ask_git(self) -> None:
        with forks.held_off():
            self._git = self._git or environment.GitStatus()

    @property
    def has_size(self) -> bool:
        return bool(self._sizes)

    def read_size(self, last_step: int) -> None:
        """Note the process's size, for the steps up to `last_step` that have none yet."""
        if self._system and not (self._sizes and self._sizes[-1][0] == last_step):
            self._sizes.append((last_step, self._system.rss_bytes()))

    def by_size(self, steps: list[Any]) -> Iterator[tuple[list[Any], int | None]]:
        """Runs of steps, each with the first size read after it or, failing that, the latest."""
        rss_bytes = None
        for last_step, rss_bytes in self._sizes:
            count = bisect_right(steps, last_step, key=itemgetter(0))
            yield steps[:count], rss_bytes
            steps = steps[count:]
        yield steps, rss_bytes
        while len(self._sizes) > 1:
            self._sizes.popleft()

    def sample(
        self, thread_id: int | None, step: int | None, pause: Callable[[], None]
    ) -> tuple[Any, ...] | None:
        """A row of `system`. The first call only starts the counters."""
        with forks.held_off(pause) as pause:
            return self._sample(thread_id, step, pause)

    def _sample(
        self, thread_id: int | None, step: int | None, pause: Callable[[], None]
    ) -> tuple[Any, ...] | None:
        self._sampled_at = time.monotonic()
        self.due = self._sampled_at + min(_GAP_S, _FIRST_GAP_S * 1.5 ** min(self._samples, 10))
        self._samples += 1
        if self._system is None:
            self._system = System()
            self._system.sample(thread_id, pause)
            self._describe(environment.fixed_settings())
            self._read_settings(self._system, training=False)
            return None
        values: dict[str, Any] = {"step": step, "time_us": time.time_ns() // 1000}
        values |= self._system.sample(thread_id, pause)
        values |= self._sample_gpu()
        if self._samples <= _SETTINGS_EVERY or self._samples % _SETTINGS_EVERY == 0:
            self._read_settings(self._system, training=self._watch or step is not None)
        if self._git:
            self._describe(self._git.read())
        return tuple(_rounded(values.get(name)) for name in _COLUMNS)

    @property
    def wants_last_sample(self) -> bool:
        """Rates over a very short time are mostly the rounding of the kernel's ticks."""
        return self._samples < 2 or time.monotonic() - self._sampled_at > _FIRST_GAP_S

    def close(self) -> None:
        if self._git:
            self._describe(self._git.read(last_chance_s=_GIT_WAIT_S))
        with forks.held_off():
            for source in (self._gpu, self._system):
                if source:
                    source.close()

    def _read_settings(self, system: System, *, training: bool) -> None:
        cores = system.cores()
        self._describe(self._changing.read(training=training))
        self._describe(
            {
                "cpu.affinity": environment.core_ranges(cores),
                "cpu.affinity_cores": len(cores),
                "cpu.limit_cores": f"{system.limit_cores():g}",
            }
        )

    def _sample_gpu(self) -> dict[str, Any]:
        if self._bindings is None:
            return {}
        if self._gpu is None or self._gpu_uuid != self._wanted_uuid:
            if self._gpu:
                self._gpu.close()
            self._gpu_uuid = self._wanted_uuid
            self._gpu = nvml.Gpu(self._bindings, self._gpu_uuid)
        self._describe(self._gpu.find())
        return self._gpu.sample()


def _rounded(value: Any) -> Any:
    """Digits that mean nothing do not compress."""
    return float(f"{value:.4g}") if isinstance(value, float) else value
