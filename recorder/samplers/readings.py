"""Takes the rows of `system`, and reads the settings that may change."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from traceml.format.columns import row_columns
from traceml.recorder import interlock
from traceml.recorder.samplers import environment, nvml
from traceml.recorder.samplers.git import GitStatus
from traceml.recorder.samplers.system import System

# The first samples come sooner, so that a job of two seconds has a few.
_FIRST_GAP_S = 0.2
_GAP_S = 1.0
# Settings seldom change once training is under way.
_SETTINGS_EVERY = 5
_GIT_WAIT_S = 1.0
_COLUMNS = row_columns("system")


class Readings:
    def __init__(self, describe: Callable[[Mapping[str, object]], None], *, watch: bool) -> None:
        self.due = 0.0  # on the monotonic clock
        self.wants_git = False
        self._describe = describe
        self._watch = watch
        self._bindings = nvml.import_bindings() if watch else None
        self._wanted_uuid: str | None = None
        self._gpu_uuid: str | None = None
        self._gpu: nvml.Gpu | None = None
        self._system: System | None = None
        self._git: GitStatus | None = None
        self._changing = environment.ChangingSettings()
        self._samples = 0
        self._sampled_at = 0.0

    def use_gpu(self, uuid: str) -> None:
        self._wanted_uuid = uuid
        self._bindings = nvml.import_bindings()

    def sample(self, thread_id: int | None, step: int | None) -> tuple[Any, ...] | None:
        """A row of `system`. The first call only starts the counters."""
        self._sampled_at = time.monotonic()
        self.due = self._sampled_at + min(_GAP_S, _FIRST_GAP_S * 1.5 ** min(self._samples, 10))
        self._samples += 1
        with interlock.held_off():
            if self._system is None:
                self._system = System()
                self._system.sample(thread_id)
                self._describe(environment.fixed_settings())
                self._read_settings(self._system, training=False)
                return None
            values: dict[str, Any] = {"step": step, "time_us": time.time_ns() // 1000}
            values |= self._system.sample(thread_id) | self._sample_gpu()
            if self._samples <= _SETTINGS_EVERY or self._samples % _SETTINGS_EVERY == 0:
                self._read_settings(self._system, training=self._watch or step is not None)
            self._read_git(None)
        return tuple(_rounded(values.get(name)) for name in _COLUMNS)

    @property
    def wants_last_sample(self) -> bool:
        """Rates over a very short time are mostly the rounding of the kernel's ticks."""
        return self._samples < 2 or time.monotonic() - self._sampled_at > _FIRST_GAP_S

    def close(self) -> None:
        with interlock.held_off():
            self._read_git(_GIT_WAIT_S)
            if self._gpu:
                self._gpu.close()

    def _read_git(self, last_chance_s: float | None) -> None:
        if self.wants_git:
            self._git = self._git or GitStatus(environment.script_path())
            self._describe(self._git.read(last_chance_s=last_chance_s))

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
