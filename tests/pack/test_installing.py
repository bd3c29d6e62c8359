import ast
import importlib.metadata
import os
import platform
import re
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from ppo_atari.util.folders import PACK
from support import ROOT

pytestmark = pytest.mark.slow

installing = runpy.run_path(str(PACK / "tools" / "installing.py"))
InstallError = installing["InstallError"]


@pytest.mark.parametrize(
    ("owner", "name", "value", "said"),
    [
        (sys, "version_info", (3, 10, 13), "Python 3.11 or later"),
        (platform, "system", lambda: "Darwin", "envpool's wheels"),
        (platform, "machine", lambda: "ppc64le", "envpool's wheels"),
        (platform, "libc_ver", lambda: ("", ""), "envpool's wheels"),
    ],
)
def test_an_unsupported_platform_stops_the_install(owner, name, value, said):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InstallError, match=said):
        patch.setattr(owner, name, value)
        installing["check_platform"]()


def test_one_setting_picks_another_torch_and_is_remembered_without_its_url(tmp_path, monkeypatch):
    url = "https://me:secret@example.invalid/secret/wheels?token=secret"
    monkeypatch.setenv("PPO_ATARI_TORCH", f"2.11.0 {url}")
    environment = installing["Environment"](tmp_path)
    steps = _, torch_step, rest = environment.pip_steps()
    assert torch_step.words == ["install", "--quiet", "torch==2.11.0"]
    assert torch_step.variables["PIP_INDEX_URL"] == url
    assert str(environment.note_path("constraints.txt")) in rest.words
    environment.installed()
    written = [path.read_text() for path in tmp_path.glob("*/*")]
    assert "secret" not in repr([written, [step.words for step in steps]])

    monkeypatch.setenv("PPO_ATARI_TORCH", f"2.11.0 {url.replace('me:secret', 'me:new')}")
    assert len(installing["Environment"](tmp_path).pip_steps()) == 2  # Nothing is uninstalled.
    monkeypatch.delenv("PPO_ATARI_TORCH")
    for note in (environment.read("torch"), f"2.11.0 {url}"):  # Earlier releases kept the URL.
        environment.write("torch", note)
        assert installing["Environment"](tmp_path).pip_steps() == [rest]
        assert "\ntorch==2.11.0\n" in environment.read("constraints.txt")


def test_a_choice_of_torch_that_is_refused_is_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("PPO_ATARI_TORCH", "me:secret@example.invalid")
    with pytest.raises(InstallError, match="give a torch version") as refusal:
        installing["Environment"](tmp_path)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("folder", [ROOT, PACK], ids=["root", "pack"])
def test_a_bare_make_lists_the_targets_and_runs_none(spawn, folder):
    listed = re.findall(r"(?m)^  make (\S+)", spawn("make", "PYTHON=false", cwd=folder).succeeds())
    makefiles = "".join((place / "Makefile").read_text() for place in {folder, PACK})
    targets = " ".join(re.findall(r"(?m)^\.PHONY: (.*)", makefiles)).split()
    assert set(listed) == set(targets) - {"help", "test-tools"}


def test_a_milabench_that_is_not_there_fails_the_target(spawn):
    child = spawn("make", "single", "MILABENCH=/nowhere", f"PYTHON={sys.executable}", cwd=ROOT)
    assert child.wait() != 0
    assert "MILABENCH=/nowhere is not a program" in child.output


def wheel_of(folder, name, version):
    """Write an empty package's wheel into a wheelhouse."""
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
        return wheel.filename


def test_an_install_from_a_vendors_shell_is_complete_and_uses_its_wheelhouse(
    tmp_path, spawn, monkeypatch
):
    spawn(sys.executable, "-m", "venv", "env").succeeds()
    zipfile.ZipFile(wheel_of(tmp_path / "wheels", "needed", "2.0")).extractall("module")
    Path("vendor.txt").write_text("needed==1.0")
    shell = {"PYTHONPATH": "module", "PIP_USER": "1", "PIP_CONSTRAINT": "vendor.txt"}
    for name, value in (shell | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels"}).items():
        monkeypatch.setenv(name, value)
    assert installing["ignored_variables"]() == [f"The install ignores {', '.join(shell)}."]

    environment = installing["Environment"](tmp_path / "env")
    (step,) = environment.pip_steps("needed", requirements_file=False)
    spawn(environment.python, "-m", "pip", *step.words, env=os.environ | step.variables).succeeds()
    spawn(environment.python, "-I", "-c", "import needed").succeeds()


def test_a_venv_without_pip_is_named_and_left_alone(spawn):
    shutil.copytree(PACK, f"benchmarks/{PACK.name}")
    Path("pyproject.toml").touch()
    spawn(sys.executable, "-m", "venv", "--without-pip", ".venv").succeeds()
    child = spawn("make", "-f", f"benchmarks/{PACK.name}/Makefile", "install", "MILABENCH=")
    assert child.wait() != 0
    assert ".venv has no pip" in child.output
    assert not Path(".venv/bin/pip").exists()


def test_a_url_is_no_base(spawn):
    child = spawn("make", "single", "MILABENCH=", "MILABENCH_BASE=gs://bucket", cwd=ROOT)
    assert child.wait() != 0
    assert "MILABENCH_BASE is a URL" in child.output


def test_requirements_in_names_every_library_that_is_imported():
    imported = set()
    for file in PACK.rglob("*.py"):
        for statement in ast.walk(ast.parse(file.read_text())):
            if isinstance(statement, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                imported.add(statement.module.partition(".")[0])
    libraries = imported - sys.stdlib_module_names - {"ppo_atari", "installing", "milabench"}
    distributions = importlib.metadata.packages_distributions()
    needed = {distributions[name][0].lower().replace("_", "-") for name in libraries}
    listed = re.findall(r"(?m)^[\w-]+", (PACK / "requirements.in").read_text().lower())
    assert needed == set(listed)


def test_the_pack_has_the_licence_and_enables_only_its_scored_entry():
    assert (PACK / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    entries = yaml.safe_load((PACK / "suite.yaml").read_text())
    enabled = [name for name, entry in entries.items() if entry.get("enabled")]
    assert enabled == [name for name, entry in entries.items() if entry.get("weight")]
