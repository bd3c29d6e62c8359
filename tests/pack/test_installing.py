import platform
import re
import runpy
import sys

import pytest

from ppo_atari.util.folders import PACK
from support import ROOT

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
    assert torch_step == (["install", "--quiet", "torch==2.11.0"], {"PIP_INDEX_URL": url})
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
