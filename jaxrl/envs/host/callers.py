"""Calling the methods of several single envs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.envs.host.faults import blame_env


class Caller:
    """Calls one env after another, in this process.

    Attributes:
        envs: The envs, or what stands in for those that are elsewhere.
        is_shared: Whether some are, so that it pays to `announce` a call.
    """

    is_shared = False

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs = envs

    def __call__(self, method: str, arguments: Mapping[int, Any]) -> list[Any]:
        """The results of "step" or "reset", given the action or the seed for some envs' places."""
        envs = self.envs
        try:
            if method == "step":
                return [envs[i].step(action) for i, action in arguments.items()]
            return [envs[i].reset(seed=seed) for i, seed in arguments.items()]
        except Exception as error:
            blame_env(error)
            raise

    def announce(self, method: str, arguments: Mapping[int, Any]) -> None:
        """Tells of the next call, so that other processes can begin on it."""

    def each(self, function: Callable[[Any], Any]) -> list[Any]:
        """What a function gives for each env."""
        return list(map(function, self.envs))
