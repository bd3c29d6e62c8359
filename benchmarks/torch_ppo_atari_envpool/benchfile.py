"""The pack as milabench sees it. This runs in milabench's interpreter, without our package."""

import asyncio
import contextlib
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from milabench import commands
from milabench.pack import Package
from milabench.sizer import resolve_argv
from milabench.system import option
from milabench.utils import select_nodes
from voir.instruments.gpu import get_gpu_info

installing, entries, monitor = (
    SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "tools" / f"{name}.py")))
    for name in ("installing", "milabench_entry", "process_monitor")
)
entries.spare_other_processes(commands)


def _gpus() -> list[dict[str, Any]]:
    return list(get_gpu_info()["gpus"].values())


class PpoAtari(Package):
    config: dict[str, Any]
    spares_other_processes = True

    @property
    def argv(self) -> Any:
        return entries.flags_that_run(super().argv)

    async def install(self) -> None:
        for warning in entries.install_warnings(self.config, option):
            await self.message(f"warning: {warning}")
        async with self._noted("install") as own:
            installing.check_platform()
            if own is None:
                await super().install()
                return
            own.mark("prepare", False)
            extra = entries.site_pip_arguments(self.config, option, own.note_path("site.txt"))
            for words, variables in own.pip_steps(*extra):
                pip = commands.CmdCommand(self, own.python, "-m", "pip", *words, env=variables)
                await pip.execute("install")
                self._check_last_process("pip")
            own.add_the_command()
            own.installed()

    async def prepare(self) -> None:
        async with self._noted("prepare"):
            await super().prepare()
            self._check_last_process("prepare.py")

    def build_run_plan(self) -> Any:
        if problem := entries.missing_install(self.config):
            return NotInstalled(self, problem)
        self.config = entries.named_for_its_flags(self.config, super().argv, bool(_gpus()))
        script = super().build_run_plan()
        if self.config["plan"]["method"] != "njobs":
            return script
        return AllNodes(Torchrun(script).use_stdout())

    def make_env(self) -> dict[str, str]:
        return {**super().make_env(), **self.own_variables()}

    def full_env(self, env: dict[str, str] | None = None) -> Any:
        """milabench calls this just before it starts each process."""
        with contextlib.suppress(RuntimeError):  # No loop runs in a dry run.
            monitor.ProcessMonitor.watch(self, asyncio.get_running_loop())
        return super().full_env(env or {}) | entries.own_gpu(self.config, _gpus())

    def own_variables(self) -> Any:
        run_folder = self.logdir if self.phase == "run" else None
        return entries.launch_variables(self.config, option, super().argv, _gpus(), run_folder)

    @contextlib.asynccontextmanager
    async def _noted(self, phase: str) -> Any:
        """milabench drops a phase's exception, so it is reported here, and noted for make.

        Gives the environment if it is the pack's own. No other is written to.
        """
        is_own = entries.has_own_environment(self.config)
        own = installing.Environment(Path(self.dirs.venv).absolute()) if is_own else None
        try:
            with own.noting(phase) if own else contextlib.nullcontext():
                yield own
        except Exception as error:
            await self.message_error(error)

    def _check_last_process(self, name: str) -> None:
        if status := self.processes[-1].wait():
            raise installing.InstallError(f"{name} ended with status {status}: see its output")


class NotInstalled(commands.CmdCommand):
    """Fails with one line, where milabench would show tracebacks for the missing voir."""

    def __init__(self, pack: Package, problem: str) -> None:
        super().__init__(pack, "sh", "-c", 'echo "$PROBLEM" >&2; exit 1', env={"PROBLEM": problem})


class Torchrun(commands.WrapperCommand):
    """milabench's own goes through benchmate, and skips torchrun where there is no GPU."""

    node_rank, is_over_ssh = 0, False

    def argv(self, **options: Any) -> Any:
        pack, entry = self.pack, self.pack.config
        nodes = select_nodes(entry["system"]["nodes"], entry.get("num_machines", 1))
        words = entries.torchrun(entry, option, [node["ip"] for node in nodes], self.node_rank)
        words += resolve_argv(pack, self.exec.argv(**options))
        return entries.self_contained(words, entry, pack.own_variables(), self.is_over_ssh)


class AllNodes(commands.ForeachNode):
    @property
    def executors(self) -> Any:
        nodes = super().executors
        for rank, ssh in enumerate(nodes if len(nodes) > 1 else ()):
            torchrun = ssh.exec.exec  # Inside milabench's wrapper for Docker.
            torchrun.node_rank, torchrun.is_over_ssh = rank, not ssh.is_local()
            torchrun.pack.phase = "run"
        return nodes

    def commands(self) -> Any:
        for pack, argv, options in super().commands():
            yield pack, argv, {**options, "stdin": entries.standard_input(pack.config)}


__pack__ = PpoAtari
