"""What functional envs that wrap another have in common."""

from collections.abc import Iterator
from typing import Any

from jaxrl.settings import Settings
from jaxrl.types import Env, Spec


class Wrapper(Settings):
    """An env with the spaces and the pace of the one inside it."""

    env: Env

    @property
    def spec(self) -> Spec:
        return self.env.spec

    @property
    def render_fps(self) -> float:
        return getattr(self.env, "render_fps", 30)

    def _check_open(self, name: str) -> None:
        """Refuses to have a field of the env inside it changed, if that would not be heeded."""


def layers(env: Any) -> Iterator[Any]:
    """An env, and each that it wraps. A user's wrapper counts if it keeps that as `env`."""
    while env is not None:
        yield env
        env = getattr(env, "env", None)
