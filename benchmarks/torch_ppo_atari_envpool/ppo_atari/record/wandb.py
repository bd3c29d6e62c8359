"""Weights & Biases, for --track."""

from typing import Any

from .. import extras
from ..errors import RunFailed
from ..results import Iteration, Result
from .observer import Observer
from .scalars import scalars


class WeightsAndBiases(Observer):
    def __init__(self) -> None:
        self._run: Any = None

    def start(self, result: Result) -> None:
        wandb, config = extras.require("wandb", "--track"), result.config
        try:
            self._run = wandb.init(
                project=config["wandb_project_name"],
                entity=config["wandb_entity"],
                name=f"{config['env_id']}__{config['exp_name']}__{config['seed']}",
                config=config,
                dir=result.output_dir,
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise RunFailed(
                f"--track failed ({error}): run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        self._run.define_metric("*", step_metric="global_step")

    def iteration(self, iteration: Iteration) -> None:
        for step, values in scalars(iteration):
            self._run.log(values | {"global_step": step})

    def finish(self, result: Result) -> None:
        run, self._run = self._run, None
        if run:
            run.finish(exit_code=0 if result.status == "ok" else 1)
