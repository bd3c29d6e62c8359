"""A fleet's verdicts as rows, for the terminal, the page and the spreadsheet."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from ppo_atari.report.fleet.hosts import compress_hosts
from ppo_atari.report.fleet.verdicts import Fleet, Kind, Node, Reason
from ppo_atari.util.text import counted, figure, printable, table

_DEVICE_COLUMNS = (
    *("workload", "name", "uuid", "rate", "of_yardstick", "joules_per_step", "mean_watts", "runs"),
)


def for_terminal(fleet: Fleet) -> str:
    """The totals, and then only what failed. The last line is for `scontrol`."""
    blocks = [
        f"{headline(fleet)}\n{rule(fleet)}",
        table(workload_rows(fleet), left=2) if fleet.yardsticks else "",
        "\n".join(map(printable, fleet.notes)),
        table(failure_rows(fleet), left=5) if fleet.failing else "",
        f"Failing hosts:\n{printable(fleet.failing_hosts)}" if fleet.failing_hosts else "",
    ]
    return "\n\n".join(filter(None, blocks))


def headline(fleet: Fleet) -> str:
    kinds = Counter(kind for node in fleet.nodes for kind in {x.kind for x in node.reasons})
    causes = ", ".join(f"{kinds[kind]} {kind}" for kind in Kind if kinds[kind])
    passed = len(fleet.nodes) - len(fleet.failing)
    verdict = f"{passed:,} of {counted(len(fleet.nodes), 'node')} passed"
    return f"{verdict}, and {len(fleet.failing):,} failed ({causes})." if causes else f"{verdict}."


def rule(fleet: Fleet) -> str:
    floor = f", or under {fleet.min_rate:,.10g} steps/s" if fleet.min_rate else ""
    limit = f"over {100 * fleet.tolerance:g}% under the yardstick and beyond the noise"
    return f"A GPU is slow if it is {limit}{floor}."


def workload_rows(fleet: Fleet) -> list[list[str]]:
    rows = [["workload", "device", "passed", "yardstick", "lowest", "highest", "J a step"]]
    for yardstick in fleet.yardsticks:
        devices = fleet.devices_under(yardstick.name)
        rates = [one.rate for one in devices if one.rate and one.of_yardstick]
        joules = [one.joules_per_step for one in devices if one.joules_per_step]
        rows.append(
            [
                yardstick.name,
                f"{yardstick.devices or 'any'} x {yardstick.model or 'any'}",
                f"{sum(one.passed for one in devices):,} of {len(devices):,}",
                *map(figure, (yardstick.rate, min(rates, default=None), max(rates, default=None))),
                figure(statistics.median(joules) if joules else None, ".3g"),
            ]
        )
    return rows


def failure_rows(fleet: Fleet) -> list[list[str]]:
    """The GPUs of a node that fail in one way share a row, which has the slowest one's text."""
    rows = [["host", "GPU", "kind", "workload", "reason"]]
    for node in fleet.failing:
        rates = {(one.workload, one.device): one.rate or 0 for one in node.devices}
        alike: dict[tuple[object, ...], list[Reason]] = defaultdict(list)
        for reason in node.reasons:
            varies = reason.kind in (Kind.SLOW, Kind.CONTENDED, Kind.STALLED)
            alike[reason.workload, reason.kind, varies or reason.text].append(reason)
        for reasons in alike.values():
            shown = min(
                reasons, key=lambda one: rates.get((one.workload or "", one.device or ""), 0)
            )
            devices = compress_hosts(one.device for one in reasons if one.device).strip("[]")
            worst = "at worst, " if len({one.text for one in reasons}) > 1 else ""
            rows.append(
                [node.host, devices or "-", shown.kind, shown.workload or "-", worst + shown.text]
            )
    return rows if len(fleet.yardsticks) > 1 else [[*row[:3], row[4]] for row in rows]


def spreadsheet_rows(fleet: Fleet) -> Iterator[list[object]]:
    """One for each GPU and workload, and one for each reason that has no GPU to stand under."""
    yield ["host", "device", *_DEVICE_COLUMNS, "passed", "node_passed", "kinds", "reasons"]
    for node in fleet.nodes:
        shown: set[Reason] = set()
        for device in node.devices:
            shown.update(reasons := node.reasons_for(device))
            values = [getattr(device, column) for column in _DEVICE_COLUMNS]
            yield [node.host, device.device, *values, *_verdict(node, reasons)]
        for reason in node.reasons:
            if reason not in shown:
                blank = [None] * (len(_DEVICE_COLUMNS) - 1)
                yield [node.host, reason.device, reason.workload, *blank, *_verdict(node, [reason])]


def _verdict(node: Node, reasons: list[Reason]) -> list[object]:
    kinds = " ".join(dict.fromkeys(reason.kind for reason in reasons))
    return [not reasons, node.passed, kinds, "; ".join(reason.text for reason in reasons)]
