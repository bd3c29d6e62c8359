"""model.pt and checkpoint.pt. Both hold only tensors and plain values, so loading runs no code."""

import dataclasses
import io
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .config import Config
from .engine import EngineState
from .envs import Spaces
from .errors import Refused
from .model import Agent, Weights
from .reading import Maybe, check, check_version, opened
from .results import Tally
from .storage import write_whole

FORMAT, VERSION = "ppo_atari", 1
MAX_BYTES = 4_000_000_000

_TENSORS = {str: torch.Tensor}
_MODEL = {"config": {str: object}, "frame_shape": [int], "actions": int, "weights": _TENSORS}
_TRAINING = {
    "first_moments": _TENSORS,
    "second_moments": _TENSORS,
    "optimizer_steps": int,
    "world_size": int,
    "log_sizes": {str: int},
    "tally": {
        **dict.fromkeys(("iterations", "steps", "rates", "measured_steps", "restarts"), int),
        **dict.fromkeys(("seconds", "measured_seconds"), float),
        "recent_scores": [float],
        "target_steps": Maybe(int),
        "target_seconds": Maybe(float),
    },
}


@dataclass(frozen=True)
class Model:
    config: Config
    spaces: Spaces
    weights: Weights


@dataclass(frozen=True)
class Checkpoint:
    """The random state is the seed and the counters: see seeds.py."""

    config: Config
    spaces: Spaces
    engine: EngineState
    tally: Tally
    world_size: int
    log_sizes: dict[str, int]
    """The bytes in each log when this was taken."""


def save_model(path: Path, model: Model) -> None:
    _save(path, model.config, model.spaces, {"weights": model.weights})


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    training = {
        "tally": dataclasses.asdict(checkpoint.tally),
        "world_size": checkpoint.world_size,
        "log_sizes": checkpoint.log_sizes,
    }
    _save(path, checkpoint.config, checkpoint.spaces, {**checkpoint.engine, **training})


def load_model(path: Path) -> Model:
    """From either kind of file."""
    return _model(_load(path), path)


def load_checkpoint(path: Path) -> Checkpoint:
    content = _load(path)
    model = _model(content, path)
    check(content, _TRAINING, path)
    for moments in ("first_moments", "second_moments"):
        _check_tensors(content[moments], model.spaces, path)
    engine = EngineState(
        weights=model.weights,
        first_moments=content["first_moments"],
        second_moments=content["second_moments"],
        optimizer_steps=content["optimizer_steps"],
    )
    tally = Tally(**{f.name: content["tally"].get(f.name) for f in dataclasses.fields(Tally)})
    return Checkpoint(
        model.config, model.spaces, engine, tally, content["world_size"], content["log_sizes"]
    )


def _save(path: Path, config: Config, spaces: Spaces, content: dict[str, Any]) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "config": config.as_json(),
        "frame_shape": [int(side) for side in spaces.frame_shape],
        "actions": spaces.actions,
    }
    buffer = io.BytesIO()
    torch.save(header | content, buffer)
    write_whole(path, buffer.getbuffer())


def _load(path: Path) -> dict[str, Any]:
    with opened(path, MAX_BYTES) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
                if damaged := archive.testzip():  # torch doesn't check the sums that it writes.
                    raise ValueError(f"its part {damaged} has changed")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise Refused(
                f"{path} is not a ppo-atari checkpoint: it holds more than tensors and plain "
                "values, and none of it was run"
            ) from None
        except Exception as error:  # A damaged archive raises many kinds.
            cause = str(error).partition("\n")[0]
            raise Refused(f"{path} is cut short, damaged or not a checkpoint: {cause}") from None
    if not isinstance(content, dict) or str(content.get("format")) != FORMAT:
        raise Refused(f"{path} is not a ppo-atari checkpoint: another program wrote it")
    check_version(content.get("version"), VERSION, path)
    return content


def _model(content: dict[str, Any], path: Path) -> Model:
    check(content, _MODEL, path)
    try:
        config = Config(**content["config"])
        channels, height, width = content["frame_shape"]
    except (ValueError, TypeError) as error:
        raise Refused(f"{path} is damaged: {error}") from None
    spaces = Spaces((channels, height, width), content["actions"])
    _check_tensors(content["weights"], spaces, path)
    return Model(config, spaces, content["weights"])


def _check_tensors(tensors: Weights, spaces: Spaces, path: Path) -> None:
    def kinds(weights: Weights) -> dict[str, object]:
        return {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}

    try:
        with torch.device("meta"):
            fits = kinds(tensors) == kinds(Agent(spaces).state_dict())
    except (RuntimeError, TypeError):
        fits = False
    if not fits:
        raise Refused(f"{path} is damaged: its tensors don't fit the network")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise Refused(f"{path} is damaged: it holds values that are not finite")
