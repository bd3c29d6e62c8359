"""model.pt and checkpoint.pt. Both hold only tensors and plain values, so loading runs no code."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import InstanceOf
from torch import Tensor, nn

from ppo_atari.algorithms.optimisers import Optimiser, OptimiserState
from ppo_atari.config import RunConfig
from ppo_atari.engines.base import EngineState
from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused
from ppo_atari.networks import NETWORKS, find_architecture
from ppo_atari.networks.base import Architecture, NetworkFactory, Weights, trainable
from ppo_atari.results.iterations import RunCounters
from ppo_atari.util.reading import check_version, opened
from ppo_atari.util.text import first_line
from ppo_atari.util.validation import keys_of, parsed, stored_as, to_json

FORMAT = "ppo_atari"
VERSION = 1
MAX_BYTES = 4_000_000_000

_Tensors = dict[str, InstanceOf[Tensor]]


@dataclass(frozen=True)
class Model:
    config: RunConfig
    spaces: Spaces
    weights: Weights
    steps: int | None = None
    """How many steps it was trained for. Earlier releases did not store that with a model."""

    def network(self, custom: NetworkFactory | None, path: Path) -> nn.Module:
        """Build the trained network. A caller's own needs `custom`, since a file holds no code."""
        architecture = find_architecture(self.config, self.spaces, custom)
        _check_shapes(self.weights, architecture.skeleton().state_dict(), architecture, path)
        return architecture.with_weights(self.weights)


@dataclass(frozen=True)
class Checkpoint:
    """All that a resume needs. The seed and the counters are its random state: see `Seeds`."""

    config: RunConfig
    spaces: Spaces
    engine: EngineState
    counters: RunCounters
    world_size: int
    log_sizes: dict[str, int]
    """The bytes in each log when this was taken."""
    run: str | None = None
    """The id of the run that saved it. Earlier releases did not store that."""

    @property
    def model(self) -> Model:
        return Model(self.config, self.spaces, self.engine.weights, self.counters.steps)


@dataclass(frozen=True)
class _StoredModel:
    config: dict[str, Any]
    frame_shape: list[int]
    actions: int
    weights: _Tensors
    steps: int | None = None


@dataclass(frozen=True)
class _StoredProgress:
    """What a checkpoint adds to a model, beside the optimiser's tensors."""

    optimizer_steps: int
    counters: Annotated[RunCounters, stored_as("tally")]
    world_size: int
    log_sizes: dict[str, int]
    run: str | None = None


def model_bytes(model: Model) -> memoryview:
    return _encoded(model, {})


def checkpoint_bytes(checkpoint: Checkpoint) -> memoryview:
    optimiser = checkpoint.engine.optimiser
    progress = _StoredProgress(
        optimiser.steps,
        checkpoint.counters,
        checkpoint.world_size,
        checkpoint.log_sizes,
        checkpoint.run,
    )
    return _encoded(checkpoint.model, optimiser.tensors | to_json(progress))


def load_model(path: Path) -> Model:
    """Load the model from a model file or a checkpoint."""
    content = _load(path)
    # Only the network matters here, and the algorithm may be one that another checkout has added.
    flags = parsed(content.get("config"), dict, path, "'config'")
    content["config"] = {name: value for name, value in flags.items() if name != "algorithm"}
    model = _model(content, path)
    is_checkpoint = "tally" in content
    if not is_checkpoint:
        return model
    progress = parsed(content, _StoredProgress, path)
    return replace(model, steps=progress.counters.steps)


def load_checkpoint(path: Path) -> Checkpoint:
    content = _load(path)
    model = _model(content, path)
    progress = parsed(content, _StoredProgress, path)
    tensors = {}
    # The optimiser names its own state, so that is whatever else the file has for each weight.
    known = {*keys_of(_StoredModel).values(), *keys_of(_StoredProgress).values()}
    for name, value in content.items():
        if name not in known and isinstance(value, dict):
            tensors[name] = parsed(value, _Tensors, path, repr(name))
            _check_finite(tensors[name], path)
    engine = EngineState(model.weights, OptimiserState(tensors, progress.optimizer_steps))
    return Checkpoint(
        model.config,
        model.spaces,
        engine,
        progress.counters,
        progress.world_size,
        progress.log_sizes,
        progress.run,
    )


def _encoded(model: Model, more: dict[str, Any]) -> memoryview:
    frame_shape = [int(side) for side in model.spaces.frame_shape]
    stored = _StoredModel(
        model.config.as_json(), frame_shape, model.spaces.actions, model.weights, model.steps
    )
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "version": VERSION} | to_json(stored) | more, buffer)
    return buffer.getbuffer()


def _load(path: Path) -> dict[str, Any]:
    with opened(path, MAX_BYTES) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
                damaged = archive.testzip()  # torch doesn't check the sums that it writes.
                if damaged:
                    raise ValueError(f"its part {damaged} has changed")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise Refused(
                f"{path} is not a ppo-atari checkpoint: it holds more than tensors and plain "
                "values, and none of it was run"
            ) from None
        except Exception as error:  # A damaged archive raises many kinds.
            cause = first_line(error)
            raise Refused(f"{path} is cut short, damaged or not a checkpoint: {cause}") from None
    if not isinstance(content, dict) or str(content.get("format")) != FORMAT:
        raise Refused(f"{path} is not a ppo-atari checkpoint: another program wrote it")
    check_version(content.get("version"), VERSION, path)
    return content


def _model(content: dict[str, Any], path: Path) -> Model:
    stored = parsed(content, _StoredModel, path)
    if len(stored.frame_shape) != 3:
        raise Refused(f"{path} is damaged: its frames have the shape {stored.frame_shape}")
    channels, height, width = stored.frame_shape
    model = Model(
        RunConfig.from_stored(stored.config, path),
        Spaces((channels, height, width), stored.actions),
        stored.weights,
        stored.steps,
    )
    _check_finite(model.weights, path)
    if model.config.network in NETWORKS:
        architecture = find_architecture(model.config, model.spaces)
        try:
            expected = architecture.skeleton().state_dict()
        except (RuntimeError, TypeError):  # Its shapes are absurd.
            expected = {}
        _check_shapes(model.weights, expected, architecture, path)
    return model


def check_state_fits(
    state: EngineState, architecture: Architecture, optimiser: Optimiser, path: object
) -> None:
    """Refuse a checkpoint whose weights or optimiser state are not for this run."""
    network = architecture.skeleton()
    _check_shapes(state.weights, network.state_dict(), architecture, path)
    for name in optimiser.state_names:
        if name not in state.optimiser.tensors:
            raise Refused(f"{path} is damaged, or is for another optimiser: {name!r} is missing")
        _check_shapes(state.optimiser.tensors[name], trainable(network), architecture, path)


def first_misfit(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """Return the name of a tensor that is missing, surplus, or of another shape or type."""
    for name in [*expected, *stored]:
        if _shape_and_type(stored.get(name)) != _shape_and_type(expected.get(name)):
            return name
    return None


def _check_shapes(
    stored: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    architecture: Architecture,
    path: object,
) -> None:
    name = first_misfit(stored, expected)
    if name:
        cause = "is damaged" if architecture.is_shipped else "is for another network"
        raise Refused(f"{path} {cause}: its tensors don't fit the network, first at {name!r}")


def _shape_and_type(tensor: Tensor | None) -> tuple[torch.Size, torch.dtype] | None:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _check_finite(tensors: Weights, path: Path) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise Refused(f"{path} is damaged: it holds values that are not finite")
