"""The shipped definitions, and how those of a run differ from them."""

from functools import cache

from ppo_atari.definitions.patches import as_imported, find_patches
from ppo_atari.definitions.source import Name, Source, digest_of_class, find_source

# A digest vouches that the hand-written code in engines/fast/ computes what the definition does,
# and that the named workloads do their published work. tests/engines/test_shipped.py has the
# comparisons, and gives the new digest after a change.
DIGESTS = {
    "Ppo": "0232442a5bd1",
    "Impala": "b7069fb6662a",
    "Adam": "4e1e1b722b22",
    "RmsProp": "22951de4260f",
    "NatureCnn": "9fb5c2713be4",
    "ResNet": "8b451bb83360",
}

_OPTIMISERS = "ppo_atari.algorithms.optimisers"
_MODELS = "ppo_atari.networks.models"
_OPTIMISER_STEP = (
    Name(_OPTIMISERS, "PlainOptimiser"),
    Name(_OPTIMISERS, "clip_divisor"),
    Name(_OPTIMISERS, "flush_if_due"),
)
_FORWARD_PASS = Name("ppo_atari.networks.base", "forward")

# Each definition is a class, followed by the code through which an engine uses it.
_ROOTS = {
    "Ppo": (Name("ppo_atari.algorithms.ppo", "Ppo"),),
    "Impala": (Name("ppo_atari.algorithms.impala", "Impala"),),
    "Adam": (Name(_OPTIMISERS, "Adam"), *_OPTIMISER_STEP),
    "RmsProp": (Name(_OPTIMISERS, "RmsProp"), *_OPTIMISER_STEP),
    "NatureCnn": (Name(_MODELS, "NatureCnn"), _FORWARD_PASS),
    "ResNet": (Name(_MODELS, "ResNet"), _FORWARD_PASS),
}

# The definitions that the values of --algorithm and --network promise.
_ALGORITHMS = {"ppo": "Ppo", "impala": "Impala"}
_ALGORITHMS_OPTIMISERS = {"ppo": "Adam", "impala": "RmsProp"}
_NETWORKS = {"nature": "NatureCnn", "resnet": "ResNet"}


def promised_definitions(algorithm: str, network: str) -> dict[str, str]:
    """Return the definitions that these flags name, by role. An added name promises none."""
    definitions = {}
    if algorithm in _ALGORITHMS:
        definitions["algorithm"] = _ALGORITHMS[algorithm]
        definitions["optimiser"] = _ALGORITHMS_OPTIMISERS[algorithm]
    if network in _NETWORKS:
        definitions["network"] = _NETWORKS[network]
    return definitions


@cache
def source_of(definition: str) -> Source:
    other_classes = [roots[0] for other, roots in _ROOTS.items() if other != definition]
    return find_source(_ROOTS[definition], left_out=other_classes)


def is_shipped(used: object) -> bool:
    """Return whether this class is a shipped definition, neither edited nor patched."""
    definition = getattr(used, "__name__", "")
    return definition in DIGESTS and describe_edit(definition, used) is None


def describe_edit(definition: str, used: object) -> str | None:
    """Say how the class that a run uses differs from a shipped definition, if it does."""
    edits = [_describe_source_edit(definition)]
    if used is not as_imported(_ROOTS[definition][0]):
        name = getattr(used, "__name__", type(used).__name__)
        digest = f" ({digest_of_class(used)})" if isinstance(used, type) else ""
        edits.append(f"{definition} replaced by {name}{digest}")
    patches = find_patches(source_of(definition).names)
    if patches:
        edits.append(f"{definition} patched at {' and '.join(patches)}")
    return ", ".join(filter(None, edits)) or None


def source_edits(algorithm: str, network: str) -> list[str]:
    """Describe the edits that the files show, which is all that a launcher can know."""
    edits = []
    for definition in promised_definitions(algorithm, network).values():
        edit = _describe_source_edit(definition)
        if edit:
            edits.append(edit)
    return edits


def as_workload_changes(edits: list[str]) -> dict[str, list[str]]:
    """Return the entry of a result's `workload_changes` for these edits."""
    if not edits:
        return {}
    return {"definitions": ["shipped", ", ".join(edits)]}


def _describe_source_edit(definition: str) -> str | None:
    digest = source_of(definition).digest
    if digest == DIGESTS[definition]:
        return None
    return f"{definition} edited ({digest})"
