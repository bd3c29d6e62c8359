"""What the harness's commands share."""

import signal
import sys
from collections.abc import Callable

from ppo_atari.config import command_line
from ppo_atari.config.command_line import OptionsT
from ppo_atari.errors import Refused, RunFailed


def run_command(main: Callable[[OptionsT], int | None], options: type[OptionsT], name: str) -> None:
    # Unwinding ends the suspended trainers too.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main(command_line.parse(options, sys.argv[1:], name)))
    except (Refused, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
