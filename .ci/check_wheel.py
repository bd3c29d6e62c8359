"""Build the wheel, install it in a clean environment of this Python, and run a short benchmark."""

from __future__ import annotations

import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
installing = runpy.run_path(str(ROOT / "benchmarks/torch_ppo_atari_envpool/tools/installing.py"))


def check(scratch: Path) -> None:
    def run(*command: str | Path, **variables: str) -> None:
        outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=scratch, env=outside | variables, check=True)

    installing["check_platform"]()
    run(sys.executable, "-m", "venv", "venv")
    environment = installing["Environment"](scratch / "venv")
    pip = [environment.python, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
    (wheel,) = scratch.glob("*.whl")
    # Without the pack's requirements.in, so that the wheel must bring its own dependencies.
    for words, variables in environment.pip_steps(str(wheel), requirements_file=False):
        run(*pip, *words, **variables)
    command = scratch / "venv" / "bin" / "ppo-atari"
    run(command, "bench", "--base", ".", "--run-name", "run", "--num-iterations", "5")
    report = json.loads(
        subprocess.check_output([command, "report", scratch / "runs/run", "--json"])
    )
    if report["fail"] or report["rates"] != 2 * report["n"]:
        sys.exit(f"error: the installed wheel gave no whole run: {report['processes']}")
    print(f"{wheel.name} works with {report['versions']}")


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))
    except (installing["InstallError"], subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
