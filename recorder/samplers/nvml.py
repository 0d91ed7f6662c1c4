"""Samples a GPU through NVML, which talks to the driver and creates no CUDA context.

NVML numbers devices its own way and ignores CUDA_VISIBLE_DEVICES, so they are matched by UUID.
"""

import os
from collections.abc import Iterator
from typing import Any

# Bits of nvmlDeviceGetCurrentClocksEventReasons. Idling and chosen clocks are not throttling.
_THROTTLE_REASONS = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
# The present name of each, and the one that older drivers and bindings have instead.
_REASONS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
_TEMPERATURE = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
# Asking each GPU for its processes is slow, so `watch` does it on one sample in this many.
_SEARCH_EVERY = 5


def import_bindings() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    return pynvml


class Gpu:
    """Every reading is None where there is no driver, no such device or no support for it."""

    def __init__(self, bindings: Any, uuid: str | None) -> None:
        """Without a `uuid`, it is the first GPU that lists this process, once one does."""
        self._nvml = bindings
        self._uuid = uuid
        self._handle: Any = None
        self._board: Any = None  # the whole GPU, if the handle is a MIG instance of it
        self._searches = 0
        self._started = bindings is not None and self._call("nvmlInit", failed=False) is None

    def close(self) -> None:
        if self._started:
            self._started = False
            self._call("nvmlShutdown")  # NVML counts its users, so the job's own use goes on

    def _call(self, function: str, *arguments: Any, failed: Any = None) -> Any:
        try:
            return getattr(self._nvml, function)(*arguments)
        except (self._nvml.NVMLError, AttributeError, UnicodeDecodeError):
            return failed

    def _either(self, functions: tuple[str, str], *arguments: Any) -> Any:
        value = self._call(functions[0], *arguments)
        return self._call(functions[1], *arguments) if value is None else value

    def _text(self, function: str, *arguments: Any) -> str | None:
        value: str | bytes | None = self._call(function, *arguments)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _devices(self) -> Iterator[tuple[Any, Any]]:
        """Each MIG instance and each GPU, with the GPU that it is on."""
        for index in range(self._call("nvmlDeviceGetCount") or 0):
            if (board := self._call("nvmlDeviceGetHandleByIndex", index)) is None:
                continue
            for slot in range(self._call("nvmlDeviceGetMaxMigDeviceCount", board) or 0):
                instance = self._call("nvmlDeviceGetMigDeviceHandleByIndex", board, slot)
                if instance is not None:
                    yield instance, board
            yield board, board

    def _is_ours(self, handle: Any) -> bool:
        if self._uuid is None:
            running = self._call("nvmlDeviceGetComputeRunningProcesses", handle) or ()
            return any(process.pid == os.getpid() for process in running)
        return _bare(self._text("nvmlDeviceGetUUID", handle) or "") == _bare(self._uuid)

    def find(self) -> dict[str, object]:
        """Look for the device. Returns its settings on the call that finds it."""
        self._searches += 1
        due = self._searches == 1 or (self._uuid is None and self._searches % _SEARCH_EVERY == 0)
        if not self._started or self._handle is not None or not due:
            return {}
        ours = (pair for pair in self._devices() if self._is_ours(pair[0]))
        self._handle, self._board = next(ours, (None, None))
        if self._handle is None:
            return {}
        memory = self._call("nvmlDeviceGetMemoryInfo", self._handle)
        return {
            "gpu.name": self._text("nvmlDeviceGetName", self._handle),
            "gpu.total_bytes": getattr(memory, "total", None),
            "gpu.driver": self._text("nvmlSystemGetDriverVersion"),
        }

    def sample(self) -> dict[str, Any]:
        if self._handle is None or not self._started:
            return {}
        # An instance has its own memory. Power, heat and clocks are those of the whole GPU.
        nvml, board = self._nvml, self._board
        memory = self._call("nvmlDeviceGetMemoryInfo", self._handle)
        utilization = self._call("nvmlDeviceGetUtilizationRates", self._handle)
        milliwatts = self._call("nvmlDeviceGetPowerUsage", board)
        reasons = self._either(_REASONS, board)
        temperature_c = self._either(_TEMPERATURE, board, nvml.NVML_TEMPERATURE_GPU)
        throttle = ",".join(name for bit, name in _THROTTLE_REASONS.items() if bit & (reasons or 0))
        return {
            "gpu_util_percent": getattr(utilization, "gpu", None),
            "gpu_used_bytes": getattr(memory, "used", None),
            "gpu_total_bytes": getattr(memory, "total", None),
            "gpu_power_w": None if milliwatts is None else milliwatts / 1000,
            "gpu_temperature_c": temperature_c,
            "gpu_sm_mhz": self._call("nvmlDeviceGetClockInfo", board, nvml.NVML_CLOCK_SM),
            "gpu_memory_mhz": self._call("nvmlDeviceGetClockInfo", board, nvml.NVML_CLOCK_MEM),
            "gpu_throttle": None if reasons is None else throttle,
        }


def _bare(uuid: str) -> str:
    """torch leaves out the prefix, and so cannot say whether it means a GPU or an instance."""
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
