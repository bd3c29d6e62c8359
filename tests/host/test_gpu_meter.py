import itertools
import threading
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import pynvml
import pytest

import scenarios
import stand_in_nvml
from ppo_atari.host import gpu_meter
from ppo_atari.host.gpu_meter import GpuMeter
from ppo_atari.host.sensors import Sensors
from ppo_atari.results.records import GpuHealth, Limit
from scenarios import SIMULATED, TOY
from support import PATIENCE, result_in, strict


def metered(uuid="1", lacks=(), unsupported=(), lost=False, **sickness):
    gpu = stand_in_nvml.Gpu(**sickness)
    with stand_in_nvml.installed(gpu, lacks=lacks, unsupported=unsupported, lost=lost) as library:
        with closing(Sensors(uuid)) as sensors:
            meter = GpuMeter(sensors, uuid)
            with meter.measuring():
                pass
            readings = meter.mean_watts, meter.health()
        assert library.users == 0
    return readings


@pytest.mark.parametrize("lacks", [(), ("CurrentClocksEventReasons",)], ids=["new", "old driver"])
@pytest.mark.parametrize(
    ("reason", "is_a_fault"),
    [
        (pynvml.nvmlClocksThrottleReasonSwPowerCap, False),
        (pynvml.nvmlClocksThrottleReasonGpuIdle, False),
        (pynvml.nvmlClocksThrottleReasonApplicationsClocksSetting, False),
        (pynvml.nvmlClocksThrottleReasonHwSlowdown, True),
        (pynvml.nvmlClocksThrottleReasonSwThermalSlowdown, True),
        (pynvml.nvmlClocksThrottleReasonHwThermalSlowdown, True),
        (pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown, True),
    ],
)
def test_which_slowdowns_are_faults(reason, is_a_fault, lacks):
    assert metered(reasons=reason, lacks=lacks)[1].throttled == is_a_fault


def test_without_the_energy_counter_the_power_is_sampled():
    assert metered(unsupported=["TotalEnergy"])[0] == 200


@pytest.mark.parametrize("missing", [{"unsupported": [""]}, {"lacks": [""]}], ids=str)
def test_a_missing_sensor_is_no_error_and_no_zero(missing):
    watts, health = metered(**missing)
    health = replace(health, other_processes=None, processes_unread=None)
    assert (watts, health) == (None, GpuHealth(health.uuid, health.driver))


def faults_of(health):
    names = ("corrected_ecc_errors", "uncorrected_ecc_errors", "earlier_uncorrected_ecc_errors")
    names += ("row_remap_pending", "row_remap_failed")
    return {name: getattr(health, name) for name in names if getattr(health, name)}


def test_a_healthy_gpu_has_no_fault_though_it_has_remapped_rows_in_the_past():
    health = metered()[1]
    assert (faults_of(health), health.unread, health.ecc_enabled) == ({}, None, True)
    assert (health.pcie_width, health.max_pcie_width, health.max_temperature) == (8, 16, 71)


@pytest.mark.parametrize(
    ("sickness", "fault"),
    [
        ({"earlier": 2}, {"earlier_uncorrected_ecc_errors": 2}),
        ({"remaps": (1, 0)}, {"row_remap_pending": True}),
        ({"remaps": (1, 0), "unsupported": ["RemappedRows"]}, {"row_remap_pending": True}),
        ({"remaps": (0, 1)}, {"row_remap_failed": True}),
    ],
)
def test_what_was_wrong_before_the_run_is_a_fault(sickness, fault):
    assert faults_of(metered(**sickness)[1]) == fault


def test_a_lost_gpu_is_not_taken_for_one_without_sensors():
    assert "fallen off the bus" in metered(lost=True)[1].unread


def probe_with_an_error(flags):
    with stand_in_nvml.installed() as library:

        def probe(*_):
            (gpu,) = library.gpus
            gpu.errors_at_start[1] = gpu.errors[1] = 1
            return Limit(1, 1, 1)

        with patch("ppo_atari.training.limit.measure", probe):
            return scenarios.train(flags).result


@pytest.mark.toy_atari
def test_errors_during_the_probe_count(simulator):
    flags = scenarios.GAME | SIMULATED | {"self_check": False, "probe": True}
    assert simulator(probe_with_an_error, flags).gpus[0]["uncorrected_ecc_errors"] == 1


def train_with_sensors(flags, stop_after=None, **options):
    with stand_in_nvml.installed(stand_in_nvml.Gpu(**options)):
        return scenarios.train(flags, stop_after=stop_after, toys=2).result


def test_a_run_records_its_energy_and_health(simulator, run, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    flags = TOY | SIMULATED | {"self_check": False, "output_dir": "out", "num_iterations": 4}
    result = simulator(train_with_sensors, flags | {"warmup_iterations": 2}, reasons=0x44)
    assert result.energy["mean_watts"] == pytest.approx(stand_in_nvml.WATTS, rel=0.02)
    joules = result.energy["mean_watts"] / result.steps_per_second
    assert result.energy["joules_per_step"] == pytest.approx(joules)
    assert (result.gpus[0]["corrected_ecc_errors"], result.slurm_job) == (0, "4711")
    said = run("report", "out").out
    for part in ("driver 580.65.06", "1,755 of 1,980 MHz", "power limit 700 W", "J a step"):
        assert part in said
    (only,) = strict(run("fleet", "out", "--min-rate=1", "--json", status=1).out)["nodes"]
    assert {reason["kind"] for reason in only["reasons"]} == {
        "gpu_throttled",
        "too_few_rates",
        "unchecked",
    }


def test_new_ecc_errors_are_recorded_when_the_run_fails(simulator, run):
    flags = TOY | SIMULATED | {"self_check": False, "output_dir": "out"}
    with pytest.raises(scenarios.Stop):
        simulator(train_with_sensors, flags, stop_after=1, new_errors=(0, 2))
    assert result_in("out")["gpus"][0]["uncorrected_ecc_errors"] == 2
    assert "new ECC errors: 2 uncorrected and 0 corrected" in run("report", "out").out


def test_the_load_is_the_mean_of_frequent_readings(monkeypatch):
    """It comes in bursts, so its median would be 5%."""
    bursts, has_eight = itertools.cycle([5, 5, 5, 85]), threading.Event()
    loads = []

    def load(_):
        loads.append(next(bursts))
        if len(loads) == 8:
            has_eight.set()
        return {"gpu": loads[-1]}

    monkeypatch.setattr(stand_in_nvml.Gpu, "UtilizationRates", load)
    monkeypatch.setattr(gpu_meter, "POLL_SECONDS", 0.001)
    with stand_in_nvml.installed(), closing(Sensors("1")) as sensors:
        meter = GpuMeter(sensors, "1")
        with meter.measuring():
            assert has_eight.wait(PATIENCE)
        assert meter.health().mean_load == pytest.approx(sum(loads) / len(loads) / 100)


@pytest.mark.parametrize(
    ("gpu", "verdict", "warnings"),
    [
        ({}, "pass", []),
        ({"processes": 2}, "inconclusive", ["contended"]),
        ({"processes": 2, "mps_clients": 1}, "pass", ["contention_unread"]),
        ({"processes": 0}, "pass", ["contention_unread"]),
    ],
    ids=["alone", "shared", "MPS", "not listed"],
)
def test_another_process_on_the_gpu_is_contention(simulator, run, gpu, verdict, warnings):
    simulator(
        train_with_sensors, TOY | SIMULATED | {"output_dir": "out", "num_iterations": 10}, **gpu
    )
    report = strict(run("report", "out", "--json").out)
    assert (report["verdict"], [found["kind"] for found in report["warnings"]]) == (
        verdict,
        warnings,
    )
    assert report["gpu_load"] == 0.5


@pytest.mark.parametrize(
    ("error", "is_unread"),
    [
        (pynvml.NVML_ERROR_NOT_SUPPORTED, False),
        (pynvml.NVML_ERROR_NO_PERMISSION, False),
        (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, False),
        (pynvml.NVML_ERROR_UNKNOWN, True),
        (pynvml.NVML_ERROR_TIMEOUT, True),
    ],
)
def test_only_some_errors_mean_a_missing_sensor(monkeypatch, error, is_unread):
    monkeypatch.setattr(stand_in_nvml.Library, "nvmlDeviceGetPowerUsage", lambda *_: error, False)
    assert bool(metered()[1].unread) == is_unread


def test_a_gpu_that_nvml_does_not_know_is_unread_only_if_it_is_nvidias():
    assert "Not Found" in metered("2")[1].unread
    with stand_in_nvml.installed(), closing(Sensors("2", is_nvidias=False)) as sensors:
        assert GpuMeter(sensors, "2").health() == GpuHealth("2")
