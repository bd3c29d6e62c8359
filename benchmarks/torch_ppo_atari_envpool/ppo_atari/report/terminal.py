"""A report as plain text."""

from ..text import printable, table
from . import wording
from .wording import Summary


def short(summary: Summary) -> str:
    return _join(summary, wording.main_facts(summary), details="")


def full(summary: Summary) -> str:
    facts = wording.main_facts(summary) + wording.background_facts(summary)
    several = len(summary["processes"]) > 1
    return _join(summary, facts, table(wording.process_table(summary), left=2) if several else "")


def _join(summary: Summary, facts: list[tuple[str, str]], details: str) -> str:
    findings = [summary["bottleneck"]] if summary["rates"] else []
    findings += [f"Warning: {warning['message']}." for warning in summary["warnings"]]
    blocks = [
        table(wording.milabench_table(summary)),
        details,
        table([*facts, ("Folder", summary["run"])], left=2),
        "\n".join(map(printable, [*findings, wording.provenance(summary)])),
    ]
    return "\n\n".join(filter(None, blocks))
