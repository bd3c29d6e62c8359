from ..results import Iteration, Result


class Observer:
    """Follows a run. `finish` comes however the run ends: also without `start`, or twice."""

    def start(self, result: Result) -> None:
        """The engine is built, and the result holds the settings as resolved."""

    def iteration(self, iteration: Iteration) -> None:
        pass

    def finish(self, result: Result) -> None:
        pass
