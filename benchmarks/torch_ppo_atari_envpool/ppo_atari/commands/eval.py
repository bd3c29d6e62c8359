"""`ppo-atari eval`."""

from collections.abc import Sequence

from .. import flags
from ..eval_config import EvalConfig
from ..signals import stop_on_signals
from ..storage import json_text
from ..text import counted, printable


def run(words: Sequence[str]) -> None:
    options = flags.parse(EvalConfig, words, "ppo-atari eval")
    with stop_on_signals() as stop:
        from ..evaluation import evaluate

        played = evaluate(options, None, stop.check)
    if options.json:
        print(json_text(played.as_json(), indent=2))
        return
    print(
        f"{played.env_id}: mean {played.mean:,.2f}, std {played.std:,.2f}, from "
        f"{min(played.returns):g} to {max(played.returns):g}, "
        f"over {counted(len(played.returns), 'game')}"
    )
    if played.truncated:
        print(f"The time limit cut {counted(played.truncated, 'game')} short.")
    if options.video:
        print(f"Video: {printable(options.video)}")
