"""How the fast engine divides its work. It follows the CPU budget and the flags, not timing."""

from typing import Any, Literal, NamedTuple

from ppo_atari.definitions.shipped import is_shipped
from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.hand_written import has_hand_written_derivative
from ppo_atari.engines.fast.worker_threads import even_slices
from ppo_atari.networks.base import constructor_of
from ppo_atari.networks.models import NatureCnn
from ppo_atari.runtime.device import is_accelerator

MAX_WORKERS = 8  # Each needs the GIL between kernels, and a gradient buffer of its own.
MAX_POOLS = 4  # On an H100 with 16 CPUs, 8 and 16 pools were slower.


class Arrangement(NamedTuple):
    learner: Literal["autograd", "pieces", "tuned"]
    learner_workers: int
    kernel_threads: int
    """The threads that each worker's kernels use."""
    pool_threads: list[int]
    """The emulator threads of each pool, if it has that many envs."""


def arrange(spec: EngineSpec) -> Arrangement:
    """Choose the learner, and divide the CPU budget among the workers and the pools."""
    config = spec.config
    budget = spec.cpu_budget
    if is_accelerator(spec.device):
        return Arrangement("autograd", 1, 1, _pool_threads(spec, _pools_for_an_accelerator(spec)))
    if any(spec.ranks.gather(config.compile)):  # All ranks need one layout of the gradient.
        return Arrangement("autograd", 1, budget, _pool_threads(spec, pools=1))

    workers, threads = _split_budget(budget)
    if config.env_pools or spec.envs.fixed_count:
        pool_threads = _pool_threads(spec, workers)
    else:  # Each worker plays a pool, on its own share of the budget.
        pool_threads = [threads] * min(workers, config.num_envs)
    is_tuned = spec.architecture.is_shipped and spec.architecture.factory is NatureCnn
    return Arrangement("tuned" if is_tuned else "pieces", workers, threads, pool_threads)


def _pools_for_an_accelerator(spec: EngineSpec) -> int:
    """More pools keep the CPUs busier, until Python cannot serve each once in a step of all envs.

    That step lasts as long as one CPU takes for its share of the envs. Serving a pool costs the
    host up to one env step's time, and half of the host's time is left to spare.
    """
    envs_per_cpu = spec.config.num_envs // spec.cpu_budget
    return max(2, min(envs_per_cpu // 2, spec.cpu_budget, MAX_POOLS))


def _pool_threads(spec: EngineSpec, pools: int) -> list[int]:
    """Return the threads of so many pools, or of as many as the flags and the envs allow."""
    budget = spec.cpu_budget
    pools = (
        1 if spec.envs.fixed_count else min(spec.config.env_pools or pools, spec.config.num_envs)
    )
    if spec.has_spare_cpus:
        # Only the count of threads keeps the emulators within the budget.
        return [share.stop - share.start for share in even_slices(budget, min(pools, budget))]
    # The CPU mask does that, so any pool may use every CPU while the others wait for actions.
    return [budget] * pools


def _split_budget(cpus: int) -> tuple[int, int]:
    """Return the workers, and the kernel threads in each, that leave the fewest CPUs idle."""

    def cpus_used(workers: int) -> int:
        return workers * (cpus // workers)

    # Of counts that use as many CPUs, `max` takes the first, which is the largest.
    most_first = range(min(cpus, MAX_WORKERS), 0, -1)
    workers = max(most_first, key=cpus_used)
    return workers, cpus // workers


def frozen_definitions(spec: EngineSpec, arrangement: Arrangement) -> list[Any]:
    """Return the shipped classes whose Python the engine will not run.

    Hand-written code runs in their place, or a graph replays the kernels that they launched.
    """
    definitions: list[object] = [type(spec.algorithm.optimiser)]
    if has_hand_written_derivative(spec.algorithm) or spec.uses_graphs:
        definitions.append(type(spec.algorithm))
    if arrangement.learner == "tuned" or spec.uses_graphs:
        definitions.append(constructor_of(spec.architecture.factory))
    return [definition for definition in definitions if is_shipped(definition)]
