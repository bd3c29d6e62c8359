"""How the fast engine divides its work. It follows the CPU budget and the flags, not timing."""

from typing import Literal, NamedTuple

from ppo_atari.config import ResolvedConfig
from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.hand_written import has_hand_written_derivative
from ppo_atari.networks.models import NatureCnn
from ppo_atari.runtime.device import is_accelerator

MAX_WORKERS = 8  # Each needs the GIL between kernels, and a gradient buffer of its own.
MAX_POOLS = 8


class Arrangement(NamedTuple):
    learner: Literal["autograd", "pieces", "tuned"]
    learner_workers: int
    kernel_threads: int
    """The threads that each worker's kernels use."""
    pools: int
    pool_threads: int
    """Emulator threads in each pool, if it has that many envs."""


def arrange(spec: EngineSpec) -> Arrangement:
    """Choose the learner, and divide the CPU budget among the workers and the pools."""
    config = spec.config
    budget = spec.cpu_budget
    if is_accelerator(spec.device):
        # The CPUs emulate. Any pool may use them all while the others wait for actions.
        pools = pools_for_an_accelerator(config, budget)
        arrangement = Arrangement(
            "autograd", learner_workers=1, kernel_threads=1, pools=pools, pool_threads=budget
        )
    elif any(spec.ranks.gather(config.compile)):  # All ranks need one layout of the gradient.
        arrangement = Arrangement(
            "autograd", learner_workers=1, kernel_threads=budget, pools=1, pool_threads=budget
        )
    else:
        workers, threads = _split_budget(budget)
        arrangement = Arrangement("pieces", workers, threads, pools=workers, pool_threads=threads)
        if spec.architecture.is_shipped and spec.architecture.factory is NatureCnn:
            arrangement = arrangement._replace(learner="tuned")
    if spec.envs.fixed_count:
        return arrangement._replace(pools=1)
    if config.env_pools:
        return arrangement._replace(pools=config.env_pools, pool_threads=budget)
    return arrangement._replace(pools=min(arrangement.pools, config.num_envs))


def pools_for_an_accelerator(config: ResolvedConfig, budget: int) -> int:
    """More pools keep the CPUs busier, until Python cannot serve each once in a step of all envs.

    That step lasts as long as one CPU takes for its share of the envs. Serving a pool costs the
    host up to one env step's time, and less than half of that with a graph.
    """
    envs_per_cpu = config.num_envs // budget
    servable = envs_per_cpu if config.cudagraphs else envs_per_cpu // 2
    return max(2, min(servable, budget, MAX_POOLS))


def _split_budget(cpus: int) -> tuple[int, int]:
    """Return the workers, and the kernel threads in each, that leave the fewest CPUs idle."""

    def cpus_used(workers: int) -> int:
        return workers * (cpus // workers)

    # Of counts that use as many CPUs, `max` takes the first, which is the largest.
    most_first = range(min(cpus, MAX_WORKERS), 0, -1)
    workers = max(most_first, key=cpus_used)
    return workers, cpus // workers


def definitions_written_by_hand(spec: EngineSpec, arrangement: Arrangement) -> list[type]:
    """Return the classes in whose place the engine runs code of its own."""
    definitions: list[type] = [type(spec.algorithm.optimiser)]
    if has_hand_written_derivative(spec.algorithm):
        definitions.append(type(spec.algorithm))
    if arrangement.learner == "tuned":
        definitions.append(NatureCnn)
    return definitions
