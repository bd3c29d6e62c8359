"""`ppo-atari train` and main.py."""

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import flags, instrument, siblings
from ..config import Config, override
from ..errors import Interrupted
from ..launch import Launch
from ..record.console import Console
from ..signals import stop_on_signals


def run(words: Sequence[str]) -> None:
    flags.show_help_if_asked(Config, words, "ppo-atari train")
    launch, events = Launch.from_environment(), instrument.attached
    given = given_flags(words, launch, events.options.flags() if events else {})
    config = Config(**given)
    with stop_on_signals() as stop, siblings.join(launch, stop, config.peer_timeout) as others:
        stop.watchers.append(lambda: _watch_launcher(launch))
        from .. import resume, training

        job = training.Job(config, launch, stop, others, observers=[Console()])
        if events:
            job.observers, job.most_rates = [*job.observers, events], events.options.stop
        if config.resume:
            job.config, job.resumed = resume.continued(given, launch)
        training.train(job)


def given_flags(words: Sequence[str], launch: Launch, of_voir: Mapping[str, Any]) -> dict[str, Any]:
    """The workload's flags, under voir's, under the user's. Moves to the user's directory."""
    if launch.caller_dir and Path(launch.caller_dir).is_dir():
        os.chdir(launch.caller_dir)
    return override(
        {**flags.read(Config, words), **of_voir}, flags.read(Config, launch.typed_flags)
    )


def _watch_launcher(launch: Launch) -> None:
    if launch.launcher_pid and not siblings.is_running(launch.launcher_pid):
        raise Interrupted(signal.SIGTERM)
