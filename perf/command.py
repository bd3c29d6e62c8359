"""What the harness's three commands share."""

import signal
import sys
from collections.abc import Callable

from ppo_atari.config import command_line
from ppo_atari.config.command_line import OptionsT
from ppo_atari.errors import Refused, RunFailed


def run_command(
    main: Callable[[OptionsT], int | None],
    options: type[OptionsT],
    name: str,
    starts_trainers: bool = True,
) -> None:
    # Unwinding ends the suspended trainers too. Without any, a signal ends the process at once,
    # because unwinding could wait for ever for the threads of an interrupted rollout.
    unwind = (lambda number, _: sys.exit(128 + number)) if starts_trainers else signal.SIG_DFL
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, unwind)
    try:
        sys.exit(main(command_line.parse(options, sys.argv[1:], name)))
    except (Refused, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
