"""The first calls of some envs: timed, and kept so that a worker can repeat them."""

import pickle
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.envs.host import games
from jaxrl.envs.host.callers import Caller
from jaxrl.envs.host.live import HostEnvs, SingleEnvs
from jaxrl.experiment.engine.workers import worker


class Trial(Caller):
    """Calls envs in this process. No env need be copied in mid-episode, as few can be.

    Attributes:
        calls: Each env's so far.
        seconds: What they have taken together.
        has_ended: Whether any env has been reset after a step.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        super().__init__(envs)
        self.calls: list[list[worker.Call]] = [[] for _ in envs]
        self.seconds, self.has_ended = 0.0, False
        self._elapsed: list[float] = []
        self._worked: list[float] = []

    def __call__(self, method: str, arguments: Mapping[int, Any]) -> list[Any]:
        given = [pickle.dumps(x) for x in arguments.values()]  # An env may change its action.
        began, began_working = time.perf_counter(), time.process_time()
        results = super().__call__(method, arguments)
        self.seconds += (elapsed := time.perf_counter() - began)
        if method == "step":
            self._elapsed.append(elapsed / len(results))
            self._worked.append((time.process_time() - began_working) / len(results))
        else:
            self.has_ended |= bool(self._elapsed)
        for i, argument, result in zip(arguments, given, results, strict=True):
            values = result[:-1] if isinstance(result, tuple) else None
            self.calls[i].append((method, argument, worker.fingerprint(values)))
        return results

    @property
    def turns(self) -> int:
        return len(self._elapsed)

    @property
    def step_seconds(self) -> float:
        """What one env's usual step takes."""
        return statistics.median(self._elapsed)

    @property
    def busy_share(self) -> float:
        """How much of that it computes, and does not wait for something else."""
        return min(statistics.median(self._worked) / self.step_seconds, 1)


def on_trial(envs: HostEnvs) -> HostEnvs:
    """Begins a Trial of envs that have just been made, if they are of a kind that could move."""
    if isinstance(envs, SingleEnvs) and not isinstance(envs.members[0], games.Layer):
        envs.caller = Trial(envs.members)
    return envs
