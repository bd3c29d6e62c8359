"""Rounds of figures as tables of medians, beside an earlier result if there is one."""

from statistics import median

from ppo_atari.util.text import table

from .suites import LIMIT, LIMIT_ROW, OWN_LIMITS

Rounds = dict[str, dict[str, list[float]]]
"""By table and row."""

NOTABLE_CHANGE = 0.05
FEWEST_ROUNDS = 3


def change(before: list[float], now: list[float]) -> str:
    """Return the change, with a * if it is over 5% and the two ranges do not overlap."""
    relative = median(now) / median(before) - 1
    apart = min(now) > max(before) or max(now) < min(before)
    enough = min(len(before), len(now)) >= FEWEST_ROUNDS
    is_notable = abs(relative) > NOTABLE_CHANGE and apart and enough
    return f"{relative:+.1%} *" if is_notable else f"{relative:+.1%}"


def render(rounds: Rounds, baseline: Rounds) -> str:
    blocks = []
    for title, rows in rounds.items():
        columns = {
            title: list(rows),
            "median": [_number(median(values)) for values in rows.values()],
            "range": [f"{_number(min(v))} to {_number(max(v))}" for v in rows.values()],
        }
        if title.endswith("steps/s"):
            limit = rounds[OWN_LIMITS.get(title, LIMIT)][LIMIT_ROW]
            columns["of the limit"] = [f"{_ratio(v, limit):.0%}" for v in rows.values()]
            columns["fast is"] = [f"{_ratio(rows['fast'], v):.2f}x" for v in rows.values()]
        earlier = baseline.get(title)
        if earlier:
            columns["before"] = [_number(median(earlier[r])) if r in earlier else "-" for r in rows]
            columns["change"] = [change(earlier[r], rows[r]) if r in earlier else "-" for r in rows]
        blocks.append(table([list(columns), *zip(*columns.values(), strict=True)]))
    legend = ["* over 5%, and beyond the range of the rounds"] if baseline else []
    return "\n\n".join(blocks + legend)


def _ratio(values: list[float], others: list[float]) -> float:
    """Take the ratio round by round, so that a slow spell of the machine cancels."""
    return median(value / other for value, other in zip(values, others, strict=True))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
