"""A workload's full name, which its files have, and the short one that people type."""

from pathlib import Path

from ppo_atari.config.launch_protocol import unchanged_name
from ppo_atari.util.folders import PACK

OUR_NAME = "torch_ppo_atari_envpool"
TRAIN = "train"  # It stands for a workload and a launcher, which an output folder does not name.
DEFAULT_WORKLOAD = "single"

QUESTIONS = {
    "single": "how fast are the node's CPUs and GPUs together?",
    "fixed": "how fast is the node with 128 envs for each GPU?",
    "resnet": "how fast is the GPU itself?",
    "impala": "how fast is the node when it acts and learns at once?",
    "compiled": "how fast is the node with torch.compile?",
    "gpus": "what does one policy gain from all of a node's GPUs?",
    "nodes": "what does one policy gain from several nodes?",
    "score": "how soon does it reach a low Breakout score?",
    "breakout": "how soon does it reach a published Breakout score?",
    "pong": "how soon does it learn Pong?",
}


def shipped_names() -> list[str]:
    return [DEFAULT_WORKLOAD, *sorted(path.stem for path in PACK.glob("configs/*.yaml"))]


def shipped_file(name: str) -> Path | None:
    """Return the file of the pack's workload of this name, if it has one."""
    short = short_name(name)
    if short == DEFAULT_WORKLOAD:
        return PACK / "dev.yaml"
    return PACK / "configs" / f"{short}.yaml" if short in shipped_names() else None


def full_name(name: str) -> str:
    """Return the one name for all spellings of a workload, also if flags have changed it."""
    name = unchanged_name(name)
    if short_name(name) == DEFAULT_WORKLOAD:  # milabench's suite has it as NAME-single.
        return OUR_NAME
    if name == short_name(name) and name in (*shipped_names(), "like"):
        return f"{OUR_NAME}-{name}"
    return name


def short_name(name: str) -> str:
    name = unchanged_name(name)
    return DEFAULT_WORKLOAD if name == OUR_NAME else name.removeprefix(f"{OUR_NAME}-")


def is_selected(name: str, select: str | None) -> bool:
    """Tell whether --select, if it is given, names this workload in any spelling."""
    return select is None or short_name(full_name(name)) == short_name(select)
