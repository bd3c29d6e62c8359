"""The pack as milabench sees it. This runs in milabench's interpreter, without our package."""

import asyncio
import contextlib
import json
import os
import runpy
import shlex
import signal
import time
import urllib.parse
from pathlib import Path
from typing import Any

from milabench import commands
from milabench.pack import Package
from milabench.utils import select_nodes
from voir.instruments.gpu import get_gpu_info

installing = runpy.run_path(str(Path(__file__).parent / "tools" / "installing.py"))

LAUNCH_VARIABLE = "PPO_ATARI_LAUNCH"  # ppo_atari/launch.py reads it.
PAUSE_SECONDS = 0.01
TORCHRUN_PORT = os.environ.get("MILABENCH_TORCHRUN_PORT", "29400")


class PpoAtari(Package):
    async def install(self) -> None:
        async with self._noted("install") as environment:
            installing["check_platform"]()
            environment.mark("prepare", False)
            site = self.config.get("pip", {})
            extra = [word for line in site.get("args", []) for word in line.split()]
            if site.get("constraints"):
                environment.write("site.txt", "\n".join(site["constraints"]))
                extra += ["-c", str(environment.note_path("site.txt"))]
            for step in environment.pip_steps(*extra):
                pip = commands.CmdCommand(self, environment.python, "-m", "pip", *step)
                await pip.execute("install", with_gpu_warden=False)
                self._check_last_process("pip")
            environment.installed()

    async def prepare(self) -> None:
        async with self._noted("prepare"):
            await super().prepare()
            self._check_last_process("prepare.py")

    def build_run_plan(self) -> Any:
        script = super().build_run_plan()
        if self.config["plan"]["method"] != "njobs":
            return script
        return AllNodes(Torchrun(script).use_stdout())

    def make_env(self) -> dict[str, str]:
        return {**super().make_env(), LAUNCH_VARIABLE: self.launch()}

    def full_env(self, env: dict[str, str] | None = None) -> Any:
        """milabench calls this just before it starts each process."""
        with contextlib.suppress(RuntimeError):  # No loop runs in a dry run.
            Attendant.attend(self, asyncio.get_running_loop())
        return super().full_env(env or {})

    def launch(self) -> str:
        gpus = [str(gpu["device"]) for gpu in get_gpu_info()["gpus"].values()]
        told: dict[str, Any] = {
            "gpu_assigned": bool(gpus),
            "devices": gpus,
            "caller_dir": str(Path.cwd()),
            "typed_flags": shlex.split(os.environ.get("PPO_ATARI_ARGS", "")),
        }
        if self.phase == "run":
            name, *repeat = (tag for tag in self.config["tag"] if self._names_the_run(tag))
            output = Path(self.logdir, ".".join([name, *repeat])).absolute()
            told["output_dir"] = str(output)
            if "device" in self.config:
                meeting = output / f".meeting.{os.getpid()}"
                told |= {"device": str(self.config["device"]), "meeting": str(meeting)}
                told["launcher_pid"] = os.getpid()
        return urllib.parse.quote(json.dumps(told))

    def _names_the_run(self, tag: str) -> bool:
        return tag == self.config["name"] or (tag[:1] == "R" and tag[1:].isdecimal())

    @contextlib.asynccontextmanager
    async def _noted(self, phase: str) -> Any:
        """milabench drops a phase's exception, so it is reported here, and noted for make."""
        environment = installing["Environment"](Path(self.dirs.venv).absolute())
        environment.mark(phase, False)
        try:
            yield environment
            environment.mark(phase, True)
        except Exception as error:
            await self.message_error(error)

    def _check_last_process(self, name: str) -> None:
        if status := self.processes[-1].wait():
            raise installing["InstallError"](f"{name} ended with status {status}: see its output")


class Torchrun(commands.WrapperCommand):
    """milabench's own goes through benchmate, and skips torchrun where there is no GPU."""

    node_rank = 0

    def argv(self, **options: Any) -> list[str]:
        pack, config = self.pack, self.pack.config
        nodes = select_nodes(config["system"]["nodes"], config.get("num_machines", 1))
        python = Path(pack.dirs.venv, "bin", "python")
        ranks = config.get("ranks_per_node") or max(1, len(config.get("devices", [])))
        words = [python, "-m", "torch.distributed.run", "--no-python", f"--nproc-per-node={ranks}"]
        if len(nodes) == 1:
            words += [
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=127.0.0.1:0",
                "--local-addr=127.0.0.1",
            ]
        else:
            words += [f"--nnodes={len(nodes)}", f"--node-rank={self.node_rank}"]
            words += [f"--master-addr={nodes[0]['ip']}", f"--master-port={TORCHRUN_PORT}"]
        # ssh carries neither the directory nor the environment, and its words meet a shell.
        settings = ["DATA_FD=1", "PYTHONUNBUFFERED=1", f"{LAUNCH_VARIABLE}={pack.launch()}"]
        words = ["env", "-C", pack.dirs.code, *settings, *words, "--", *self.exec.argv(**options)]
        return [shlex.quote(str(word)) if self.remote else str(word) for word in words]


class AllNodes(commands.ForeachNode):
    def make_new_node_executor(self, rank: int, node: dict[str, Any], base: Any) -> Any:
        executor = super().make_new_node_executor(rank, node, base)
        executor.node_rank, executor.pack.phase = rank, "run"
        return executor


class Attendant:
    """Does two things for as long as our processes run.

    milabench polls them without a pause, which takes a whole core from the benchmark: a callback
    that sleeps gives it back. And it puts off SIGINT and SIGTERM until they end: they go to them.
    """

    current: "Attendant | None" = None

    @classmethod
    def attend(cls, pack: Package, loop: asyncio.AbstractEventLoop) -> None:
        cls.current = cls.current or cls(loop)
        cls.current.packs.append(pack)

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.packs: list[Package] = []
        self._loop = loop
        self._handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
        for number, handler in self._handlers.items():
            if callable(handler):
                signal.signal(number, self._pass_on)
        loop.call_soon(self._pause)

    def _running(self) -> list[Any]:
        return [one for pack in self.packs for one in pack.processes if one.poll() is None]

    def _pause(self) -> None:
        if self._running():
            time.sleep(PAUSE_SECONDS)
            self._loop.call_soon(self._pause)
            return
        Attendant.current = None
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._pass_on:
                signal.signal(number, handler)

    def _pass_on(self, number: int, frame: Any) -> None:
        for process in self._running():
            process.send_signal(number)
        handler: Any = self._handlers[signal.Signals(number)]
        handler(number, frame)


__pack__ = PpoAtari
