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


def _load_tool(name: str) -> SimpleNamespace:
    """Load a file of tools/ by its path, since milabench does not put the pack on sys.path."""
    path = Path(__file__).parent / "tools" / f"{name}.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


installing = _load_tool("installing")
entries = _load_tool("milabench_entry")
monitor = _load_tool("process_monitor")


def _gpus() -> list[dict[str, Any]]:
    return list(get_gpu_info()["gpus"].values())


class PpoAtari(Package):
    config: dict[str, Any]

    def __init__(self, config: dict[str, Any], *arguments: Any, **options: Any) -> None:
        super().__init__(config, *arguments, **options)
        # A suite clears the GPUs before each benchmark. Run alone, we may be on a shared machine.
        self.spares_other_processes = not config.get("in_suite")
        if self.spares_other_processes:
            entries.spare_other_processes(commands)

    @property
    def argv(self) -> Any:
        return [*super().argv, *entries.typed_words()]

    async def install(self) -> None:
        for warning in entries.install_warnings(self.config, option):
            await self.message(f"warning: {warning}")
        async with self._noted("install") as venv:
            installing.check_platform()
            installing.refuse_a_url(Path(self.dirs.venv))
            if venv is None:
                await super().install()
                return
            venv.mark("prepare", False)
            for notice in installing.ignored_variables():
                await self.message(notice)
            extra = entries.site_pip_arguments(self.config, option, venv.note_path("site.txt"))
            for words, variables in venv.pip_steps(*extra):
                pip = commands.CmdCommand(self, venv.python, "-m", "pip", *words, env=variables)
                await pip.execute("install")
                self._check_last_process("pip")
            venv.add_the_command()
            venv.installed()

    async def prepare(self) -> None:
        async with self._noted("prepare"):
            await super().prepare()
            self._check_last_process("prepare.py")

    def build_run_plan(self) -> Any:
        problem = entries.missing_install(self.config)
        if problem:
            return NotInstalled(self, problem)
        self.config = entries.named_for_its_flags(self.config, super().argv, bool(_gpus()))
        script = super().build_run_plan()
        if self.config["plan"]["method"] != "njobs":
            return script
        return AllNodes(Torchrun(script).use_stdout())

    def make_env(self) -> dict[str, str]:
        return {**super().make_env(), **self.launcher_variables()}

    def full_env(self, env: dict[str, str] | None = None) -> Any:
        """milabench calls this just before it starts each process."""
        with contextlib.suppress(RuntimeError):  # No loop runs in a dry run.
            monitor.ProcessMonitor.watch(self, asyncio.get_running_loop())
        return super().full_env(env or {}) | entries.own_gpu(self.config, _gpus())

    def launcher_variables(self) -> Any:
        run_folder = self.logdir if self.phase == "run" else None
        return entries.launch_variables(self.config, option, super().argv, _gpus(), run_folder)

    @contextlib.asynccontextmanager
    async def _noted(self, phase: str) -> Any:
        """Report a phase's exception, which milabench would drop, and note the outcome for make.

        Yield the virtual environment if it is the pack's own, and otherwise None.
        """
        venv = None
        noting = contextlib.nullcontext()
        if entries.has_own_environment(self.config):
            venv = installing.Environment(Path(self.dirs.venv).absolute())
            noting = venv.noting(phase)
        try:
            with noting:
                yield venv
        except Exception as error:
            await self.message_error(error)

    def _check_last_process(self, name: str) -> None:
        status = self.processes[-1].wait()
        if status:
            raise installing.InstallError(f"{name} ended with status {status}: see its output")


class NotInstalled(commands.CmdCommand):
    """This fails with one line, where milabench would show tracebacks for the missing voir."""

    def __init__(self, pack: Package, problem: str) -> None:
        super().__init__(pack, "sh", "-c", 'echo "$PROBLEM" >&2; exit 1', env={"PROBLEM": problem})


class Torchrun(commands.WrapperCommand):
    """This replaces milabench's wrapper, which uses benchmate and runs torchrun only on GPUs."""

    node_rank = 0
    is_over_ssh = False

    def argv(self, **options: Any) -> Any:
        pack = self.pack
        entry = pack.config
        nodes = select_nodes(entry["system"]["nodes"], entry.get("num_machines", 1))
        words = entries.torchrun(entry, option, [node["ip"] for node in nodes], self.node_rank)
        words += resolve_argv(pack, self.exec.argv(**options))
        return entries.self_contained(words, entry, pack.launcher_variables(), self.is_over_ssh)


class AllNodes(commands.ForeachNode):
    """This runs Torchrun on every node, and tells each node its rank."""

    @property
    def executors(self) -> Any:
        nodes = super().executors
        if len(nodes) <= 1:  # A lone node's command is not wrapped in ssh.
            return nodes
        for rank, ssh in enumerate(nodes):
            torchrun = ssh.exec.exec  # Inside milabench's wrapper for Docker.
            torchrun.node_rank = rank
            torchrun.is_over_ssh = not ssh.is_local()
            torchrun.pack.phase = "run"
        return nodes

    def commands(self) -> Any:
        for pack, argv, options in super().commands():
            yield pack, argv, {**options, "stdin": entries.standard_input(pack.config)}


__pack__ = PpoAtari
