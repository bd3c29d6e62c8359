"""prepare.py: prove that a run with these flags can work here, or say what to mend."""

import importlib
from collections.abc import Sequence

from .. import flags
from ..config import Config
from ..errors import RunFailed
from ..host.cpus import find_budget
from ..launch import Launch
from ..paths import check_writable
from ..text import counted, printable
from .train import given_flags

_NEEDED = ("numpy", "torch", "envpool", "voir", "tensorboardX")


def run(words: Sequence[str]) -> None:
    flags.show_help_if_asked(Config, words, "ppo-atari prepare")
    launch = Launch.from_environment()
    config = Config(**given_flags(words, launch, {}))
    if config.output_dir:
        check_writable(config.output_dir / "result.json", "--output-dir")
    for name in _NEEDED:
        try:
            importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise RunFailed(f"{name} cannot be imported ({error}): run `make install`") from error
    _try_a_step(config, launch)


def _try_a_step(config: Config, launch: Launch) -> None:
    import torch

    from .. import device as devices
    from .. import planning
    from ..distributed import Ranks
    from ..model import initial_agent

    config, source = planning.find_source(config, None)
    device = devices.choose(config, launch)
    budget = find_budget(config.cpus, launch.devices, launch.local_index)
    plan = planning.make_plan(config, source, device, budget, launch, Ranks())
    pool = source.open(slice(0, 1), [plan.seed], threads=1)
    try:
        with devices.torch_settings(plan, device, budget.count):
            agent = initial_agent(source.spaces, plan.seed, plan.precision).to(device)
            logits, _ = agent(torch.from_numpy(pool.frames).to(device).float())
            action = logits.argmax(1).cpu().numpy()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunFailed(f"the network cannot run on {device} ({cause}): {devices.MEND}") from error
    pool.step(action)
    ready = (
        f"Ready: {plan.env_id} on {devices.name_of(device) or device}, torch {torch.__version__}, "
        f"CPU budget {budget.count} ({budget.reason}), {counted(plan.num_envs, 'env')}"
    )
    print(printable(ready))
