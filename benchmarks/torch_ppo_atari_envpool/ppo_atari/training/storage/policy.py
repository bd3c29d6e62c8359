"""A trained policy outside its run: finding its weights, and what it must carry to be played."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from ppo_atari.config import RunConfig
from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused
from ppo_atari.networks.base import Architecture, NetworkFactory, Weights
from ppo_atari.results.output_folder import read_iterations, read_result
from ppo_atari.results.records import CHECKPOINT_FILE, MODEL_FILE, RESULT_FILE, StoredResult
from ppo_atari.runtime.torch_settings import torch_settings
from ppo_atari.training.storage.checkpoint import Model, first_misfit, load_model

log = logging.getLogger(__name__)

_ORIGIN = "ppo_atari_origin"  # The attribute of a module that holds its Origin, and a digest.


@dataclass(frozen=True)
class Origin:
    """What a policy was trained on. Its module carries this, so that `evaluate` needs no more."""

    config: RunConfig
    spaces: Spaces
    steps: int | None
    own_envs: str | None
    file: Path | None = None
    device: str | None = None
    cpus: int | None = None
    """Only `Iteration.policy` sets `device` and `cpus`. A stored policy plays anywhere."""


def as_policy(network: nn.Module, origin: Origin) -> nn.Module:
    setattr(network, _ORIGIN, (origin, digest_of(network.state_dict())))
    return network.eval()


def origin_of(policy: nn.Module) -> Origin:
    if not hasattr(policy, _ORIGIN):
        raise Refused(
            f"this {type(policy).__name__} does not say what it was trained on: give a path, or a "
            "module from Iteration.policy() or load_policy()"
        )
    origin: Origin
    origin, digest = getattr(policy, _ORIGIN)
    if digest_of(policy.state_dict()) != digest:  # The caller has loaded other weights into it.
        return replace(origin, file=None, steps=None)
    return origin


def load_policy(path: Path, custom: NetworkFactory | None) -> nn.Module:
    """Return the policy in a model, a checkpoint or an output folder, on the CPU."""
    with torch_settings(RunConfig(), torch.device("cpu"), torch.get_num_threads()):
        file, model, result = _find_model(path)
        network = model.network(custom, file)
        if custom and result:
            architecture = Architecture(custom, model.spaces, is_custom=True)
            if not architecture.could_be(result.own_network):
                raise Refused(
                    f"{file} is for another network: its tensors fit, but it was trained as "
                    f"{result.own_network}, and network gives {architecture.describe()}"
                )
    own_envs = result.own_envs if result else None
    return as_policy(network, Origin(model.config, model.spaces, model.steps, own_envs, file))


def load_initial_weights(path: Path, architecture: Architecture) -> Weights:
    """Return the weights for --init-from, or refuse them if they do not fit the run's network."""
    file, model, _ = _find_model(path)
    misfit = first_misfit(model.weights, architecture.skeleton().state_dict())
    if misfit:
        raise Refused(
            f"--init-from {file} does not fit this run's network, first at {misfit!r}: it is a "
            f"{model.config.network_name} for frames of {model.spaces.frame_shape} and "
            f"{model.spaces.actions} actions. Give the same network, and a game with those"
        )
    return model.weights


def digest_of(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:12]


def digest_of_the_weights_in(path: Path) -> str:
    _, model = _most_trained(path)
    return digest_of(model.weights)


def _find_model(path: Path) -> tuple[Path, Model, StoredResult | None]:
    """Load the weights at this path, and warn if their run says that they may mislead.

    The run's result is None if the file was copied elsewhere, or if the result is damaged.
    """
    file, model = _most_trained(path)
    if file.name not in (MODEL_FILE, CHECKPOINT_FILE) or not (file.parent / RESULT_FILE).exists():
        return file, model, None
    result = None
    with suppress(Refused):
        result = read_result(file.parent)
        if result.self_check and not result.self_check.passed:
            log.warning("%s is from a run that failed its self-check, so it may be wrong", file)
        if result.diverged:
            log.warning("%s is from a run that diverged, and was saved before that", file)
        steps = sum(iteration.steps for iteration in read_iterations(file.parent))
        if model.steps is not None and steps > model.steps:
            log.warning(
                "%s has the weights of step %d, and its run has reached step %d. For the present "
                "weights during training, use Iteration.policy()",
                file,
                model.steps,
                steps,
            )
    return file, model, result


def _most_trained(path: Path) -> tuple[Path, Model]:
    """Load a file, or whichever of a folder's model and checkpoint was trained for longer.

    A run that was lengthened and then interrupted has a model that is behind its checkpoint.
    """
    if not path.is_dir():
        return path, load_model(path)
    saved = _saved_files(path, ["."]) or _saved_files(path, ["*", "*/D*"])
    if not saved:
        raise Refused(f"{path} holds neither {MODEL_FILE} nor {CHECKPOINT_FILE}: give such a file")
    folders = sorted({file.parent for file in saved})
    if len(folders) > 1:
        raise Refused(f"{path} holds {len(folders)} models: give one, such as {folders[0]}")
    models = {file: load_model(file) for file in saved}
    best = max(models, key=lambda file: models[file].steps or -1)
    return best, models[best]


def _saved_files(folder: Path, patterns: list[str]) -> list[Path]:
    """Return the models, and then the checkpoints, in the subfolders that match these patterns."""
    files: list[Path] = []
    for name in (MODEL_FILE, CHECKPOINT_FILE):
        for pattern in patterns:
            files += folder.glob(f"{pattern}/{name}")
    return files
