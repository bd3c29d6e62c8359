"""The part that a starting process adds to its run: what it is, and where it takes over."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from ppo_atari.algorithms import make_algorithm
from ppo_atari.config import ResolvedConfig
from ppo_atari.definitions.shipped import as_workload_changes
from ppo_atari.errors import Refused
from ppo_atari.host.machine import (
    describe_machine,
    installed_versions,
    slurm_job,
    variables_to_store,
)
from ppo_atari.launch.changes import workload_changes
from ppo_atari.results.facts import differences
from ppo_atari.results.output_folder import read_iterations
from ppo_atari.results.parts import Part, in_effect
from ppo_atari.results.records import Resources
from ppo_atari.results.segments import split_into_segments
from ppo_atari.runtime import device as devices
from ppo_atari.training.meters import describe_gpu
from ppo_atari.training.planning import Plan
from ppo_atari.training.storage.checkpoint import Checkpoint
from ppo_atari.training.storage.opening import OpenRun, choose_folder
from ppo_atari.training.storage.policy import digest_of
from ppo_atari.training.storage.resumed_flags import announce_a_greater_length
from ppo_atari.training.storage.state import RunState


def add_a_part(plan: Plan, folder: OpenRun) -> RunState:
    """Return the run's state with a part for this process, in which every flag has its value."""
    hardware = plan.hardware
    launcher = hardware.process.launcher
    # The check has collectives, so one rank that asks for it decides for all.
    asks_for_self_check = plan.config.asks_for_self_check(hardware.is_accelerated)
    config = replace(
        plan.config,
        device=str(hardware.device),
        cpus=hardware.budget.count,
        self_check=any(hardware.ranks.gather(asks_for_self_check)),
        output_dir=choose_folder(plan.config, launcher) if launcher.rank == 0 else None,
    )
    part = _describe_the_process(plan, config, folder)
    if folder.parts:
        part.run = folder.parts[-1].run
        part.number = folder.parts[-1].number + 1
    state = RunState(config, [*folder.parts, part])
    if folder.checkpoint:
        state = _after_the_checkpoint(state, folder.checkpoint, folder.path, plan)
        # The run has the first rank's descriptions, and another rank's envs may differ by design.
        mismatch = hardware.ranks.from_first(folder.mismatch_with(plan.games, plan.network))
        if mismatch:
            raise Refused(mismatch)
    part.counters, part.trains = hardware.ranks.from_first((part.counters, part.trains))
    part.after_iteration = part.counters.iterations
    return state


def _after_the_checkpoint(
    state: RunState, checkpoint: Checkpoint, path: Path, plan: Plan
) -> RunState:
    """Start the part's counters at the checkpoint's, with the rates of its own segment alone."""
    part = state.part
    config = state.config
    part.counters = replace(checkpoint.counters, restarts=checkpoint.counters.restarts + 1)
    part.after_iteration = part.counters.iterations
    if checkpoint.run != part.run:
        part.copied_from = checkpoint.run
    if config.total_timesteps > checkpoint.config.total_timesteps:
        part.earlier_lengths = [checkpoint.config.total_timesteps]
        old_config = checkpoint.config.resolved(1, False, checkpoint.world_size)
        before = make_algorithm(old_config, plan.own_algorithm)
        now = make_algorithm(config, plan.own_algorithm)
        announce_a_greater_length(before, now, part.after_iteration)

    earlier_parts = in_effect(state.parts[:-1])
    trained = [earlier for earlier in earlier_parts if earlier.trains]
    if trained and part.trains:
        part.starts_a_segment = bool(differences(trained[-1].conditions, part.conditions))
    logged = read_iterations(path, last=part.after_iteration)
    segment = split_into_segments([*earlier_parts, part], logged)[-1]
    if part.trains:
        part.counters = replace(part.counters, rates=0, measured_steps=0, measured_seconds=0.0)
        for iteration in segment.iterations:
            part.counters.add_rate(iteration.steps, iteration.seconds)
    return replace(state, earlier_rates=segment.result.earlier_rates)


def _describe_the_process(plan: Plan, config: ResolvedConfig, folder: OpenRun) -> Part:
    hardware = plan.hardware
    launcher = hardware.process.launcher
    device = hardware.device
    budget = hardware.budget
    previous = folder.last_part if folder.checkpoint else None
    envs_follow_cpus = folder.config.num_envs is None
    if previous and previous.resources.cpu_budget == budget.count:
        envs_follow_cpus = previous.resources.envs_follow_cpus
    changes = previous.workload_changes if previous else workload_changes(launcher)
    initial_weights = previous.initial_weights if previous else None
    if plan.initial_weights:
        initial_weights = digest_of(plan.initial_weights)
    return Part(
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        trains=folder.has_training_left,
        config=config.as_json() | {"batch_size": config.batch_size},
        given=None if folder.checkpoint else folder.learning_flags,
        workload_changes=changes | as_workload_changes(plan.edits),
        flop_per_step=plan.network.costs.flop_per_step(config.update_epochs),
        own_envs=plan.games.describe(),
        env_arguments=plan.games.describe_arguments(),
        initial_weights=initial_weights,
        own_network=plan.network.describe(),
        resources=Resources(
            cpu_budget=budget.count,
            cpu_source=budget.source,
            cpu_reason=budget.reason,
            cpus=budget.cpus,
            cpus_shared=budget.shared,
            envs_follow_cpus=envs_follow_cpus,
            cudagraphs=plan.uses_graphs,
            device=str(device),
            convolution_precision=devices.convolution_precision(device, config.precision),
            world_size=launcher.world_size,
        ),
        machine=describe_machine(devices.name_of(device)),
        gpus=describe_gpu(device),
        versions=installed_versions(),
        slurm_job=slurm_job(),
        variables=variables_to_store(launcher.variables),
    )
