"""The real pynvml module, with the functions that would reach the driver replaced."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from tests.writer.jobs import Loop, ranks, settings, table, until
from traceml.format.compaction import read_journal
from traceml.format.layout import Span
from traceml.recorder.samplers.nvml import Gpu


def board(uuid, percent, **more):
    readings = {
        "UUID": uuid,
        "Name": b"Simulated GPU",
        "UtilizationRates": SimpleNamespace(gpu=percent),
        "MemoryInfo": SimpleNamespace(used=10, total=80),
        "PowerUsage": 250_500,
        "TemperatureV": {pynvml.NVML_TEMPERATURE_GPU: 71},
        "ClockInfo": {pynvml.NVML_CLOCK_SM: 1410, pynvml.NVML_CLOCK_MEM: 1593},
        "CurrentClocksEventReasons": pynvml.nvmlClocksEventReasonGpuIdle,
        "ComputeRunningProcesses": [],
    }
    return readings | more


@pytest.fixture
def boards(monkeypatch):
    """A device is a dict of readings. One that it lacks is not supported."""
    devices = [board("GPU-aaaa", 5), board("GPU-bbbb", 95)]
    users = []

    def reader(name):
        def read(device, *which):
            try:
                return device[name][which[0]] if which else device[name]
            except KeyError:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED) from None

        return read

    for name in dir(pynvml):
        if name.startswith("nvmlDeviceGet"):
            monkeypatch.setattr(pynvml, name, reader(name.removeprefix("nvmlDeviceGet")))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: users.append(1))
    monkeypatch.setattr(pynvml, "nvmlShutdown", users.pop)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "550.54")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", devices.__len__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", devices.__getitem__)
    yield devices
    assert not users


def sample(uuid):
    gpu = Gpu(pynvml, uuid)
    gpu.find()
    readings = gpu.sample()
    gpu.close()
    return readings


def test_the_device_is_matched_by_uuid_and_not_by_index(boards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert sample("bbbb") == {
        "gpu_util_percent": 95,
        "gpu_used_bytes": 10,
        "gpu_total_bytes": 80,
        "gpu_power_w": 250.5,
        "gpu_temperature_c": 71,
        "gpu_sm_mhz": 1410,
        "gpu_memory_mhz": 1593,
        "gpu_throttle": "",
    }
    assert sample("GPU-cccc") == {}


def test_throttle_reasons_are_named_with_an_old_driver_too(boards):
    del boards[0]["CurrentClocksEventReasons"]
    boards[0]["CurrentClocksThrottleReasons"] = (
        pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    )
    assert sample("aaaa")["gpu_throttle"] == "power_cap,hardware_thermal"


def test_the_temperature_is_read_with_an_old_driver_too(boards):
    boards[0]["Temperature"] = boards[0].pop("TemperatureV")
    assert sample("aaaa")["gpu_temperature_c"] == 71


def test_any_reading_may_be_unsupported(boards):
    boards[0] = {"UUID": "GPU-aaaa"}
    assert set(sample("aaaa").values()) == {None}


def test_a_mig_instance_has_its_own_memory_and_its_boards_power(boards):
    instance = {"UUID": "MIG-dddd", "MemoryInfo": SimpleNamespace(used=1, total=10)}
    boards[1] |= {"MaxMigDeviceCount": 7, "MigDeviceHandleByIndex": {3: instance}}
    readings = sample("GPU-dddd")
    assert (readings["gpu_total_bytes"], readings["gpu_power_w"]) == (10, 250.5)
    assert readings["gpu_util_percent"] is None


def utilization(run_dir):
    rows = ranks(run_dir) and read_journal(run_dir, Span(0, 0, 0, 0)).tables().get("system")
    return rows["gpu_util_percent"].to_pylist() if rows else []


def test_readings_and_settings_reach_the_trace(boards, tmp_path):
    loop = Loop(tmp_path)
    loop.writer.use_gpu("bbbb")
    until(lambda: 95 in utilization(tmp_path))
    loop.close()
    found = settings(tmp_path)
    assert [found[f"gpu.{key}"] for key in ("name", "total_bytes", "driver")] == [
        "Simulated GPU",
        "80",
        "550.54",
    ]


def test_watch_mode_finds_the_gpu_that_lists_this_process(boards, tmp_path):
    boards[1]["ComputeRunningProcesses"] = [SimpleNamespace(pid=os.getpid())]
    writer = Loop(tmp_path, "watch").writer
    until(lambda: 95 in utilization(tmp_path))
    writer.close(120)
    assert set(table(tmp_path, "system")["gpu_util_percent"]) == {95}


def test_without_a_driver_it_is_silent(tmp_path, monkeypatch, capfd):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    loop = Loop(tmp_path)
    loop.writer.use_gpu("bbbb")
    until(lambda: len(utilization(tmp_path)) > 1)
    loop.close()
    assert set(table(tmp_path, "system")["gpu_util_percent"]) == {None}
    assert (capfd.readouterr().err, ranks(tmp_path)[0].notes) == ("", ())
