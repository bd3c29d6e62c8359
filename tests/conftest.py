import os
import shutil
import signal
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

import economies  # noqa: F401
import stand_in_atari
import stand_in_clock
from children import executed, forked
from ppo_atari import cli
from ppo_atari.util.folders import PACK
from ppo_atari.util.hostlist import expand_hosts
from remote import Remote
from scenarios import SIMULATED
from support import STAND_INS, TESTS, Trainee, ppo_atari_after, strict

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell ignores SIGINT and SIGQUIT in what it starts in the background, and nohup ignores SIGHUP.
# Children would inherit that. They do not inherit a handler, so one that does nothing stands in.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"start_child", "simulators", "slurm"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("milabench"):  # The first of them installs torch.
            item.add_marker(pytest.mark.timeout(2400))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("torch sees no accelerator")
    if item.get_closest_marker("milabench") and not shutil.which(os.environ.get("MILABENCH", "")):
        pytest.skip("MILABENCH names no milabench executable")
    if item.get_closest_marker("two_cpus") and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "MILABENCH_", "PPO_ATARI_", "MAKE")) and "TORCH" not in name:
            monkeypatch.delenv(name)
    monkeypatch.setenv("MILABENCH_GPU_ARCH", "cpu")  # On a GPU milabench kills other processes.
    monkeypatch.setenv("PYTHONPATH", f"{STAND_INS}:{PACK}:{TESTS}")
    monkeypatch.setenv("COLUMNS", "1000")  # So that no phrase is wrapped.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Tests run side by side.
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def clock():
    yield stand_in_clock.install()
    stand_in_clock.remove()


@pytest.fixture(autouse=True)
def toy_atari(request, monkeypatch):
    mark = request.node.get_closest_marker("toy_atari")
    if mark and mark.args != (False,):
        monkeypatch.setenv(stand_in_atari.VARIABLE, "1")
    with stand_in_atari.installed_if_asked():
        yield


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    """`ppo-atari` in this process. It must exit with `status`."""

    def run(*words, status=0):
        capsys.readouterr()
        outcome = Outcome(cli.run([str(word) for word in words]), *capsys.readouterr())
        assert status in (None, outcome.status), outcome
        return outcome

    return run


@pytest.fixture
def refused(run):
    """The one line with which `ppo-atari` refuses these words."""

    def refused(*words):
        line = run(*words, status=2).err.splitlines()[-1]
        assert line.startswith("error: ")
        return line

    return refused


@pytest.fixture
def fleet(run):
    """Judge the folder `fleet`, and return each node's JSON by its host."""

    def fleet(*words, status=1):
        found = strict(run("fleet", "fleet", "--json", *words, status=status).out)
        assert found["passed"] == (found["verdict"] == "pass") == (status == 0)
        for key, verdict in (("failing_hosts", "fail"), ("rerun_hosts", "inconclusive")):
            labels = {node["host"] for node in found["nodes"] if node["verdict"] == verdict}
            hosts = {label.split(" (")[0] for label in labels if not label.endswith("/")}
            assert set(expand_hosts(found[key])) == hosts
        return {node["host"]: node for node in found["nodes"]}

    return fleet


@pytest.fixture
def start_child(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("logs"), count()
    with ExitStack() as stack:

        def start_child(how, what, **options):
            child = how(what, folder / f"{next(numbers)}.log", **options)
            stack.callback(child.end)
            return child

        yield start_child


@pytest.fixture
def spawn(start_child):
    """A program, started afresh."""
    return lambda *command, **options: start_child(executed, command, **options)


@pytest.fixture
def fork(start_child):
    """`ppo-atari` in a process that has loaded the libraries already. It calls `first` first."""

    def fork(*words, first=None, **options):
        return start_child(
            forked, partial(ppo_atari_after, first, list(map(str, words))), **options
        )

    return fork


@pytest.fixture
def trainee():
    with ExitStack() as stack:

        def trainee(*args, **flags):
            made = Trainee(*args, **flags)
            stack.callback(made.engine.close)
            return made

        yield trainee


@pytest.fixture(scope="session")
def simulators():
    """Two processes that have the simulated accelerator. Each starts when it is first used."""
    with closing(Remote()) as first, closing(Remote()) as second:
        yield first, second


@pytest.fixture
def simulator(simulators):
    return simulators[0]


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def accelerator(request, simulator):
    """Calls a function with flags to which the device has been added."""

    def call(function, flags, *args, **kwargs):
        if request.param == "simulated":
            return simulator(function, flags | SIMULATED, *args, **kwargs)
        if flags.get("cudagraphs") and not torch.cuda.is_available():
            pytest.skip("needs CUDA")
        return function(flags | {"device": None}, *args, **kwargs)

    return call


@pytest.fixture(params=["fast", "reference"])
def engine(request):
    return request.param
