"""Resets that were computed ahead, for an env in which they cost much."""

from typing import Any

import jax

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size
from jaxrl._helpers.trees import take
from jaxrl.envs import env_calls
from jaxrl.envs.wrappers import Wrapper
from jaxrl.settings import static
from jaxrl.types import Env, PyTree, Spec, TimeStep

_MOST_RESETS = 2**20


class ResetPool(Wrapper):
    """An env that starts each episode from one of `starts`, drawn at random."""

    starts: tuple[PyTree, TimeStep]
    size: int = static()
    seed: int = static()

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        index = draws.integers(key, (), self.size)
        start: tuple[PyTree, TimeStep] = take(jax.tree.map(jax.numpy.asarray, self.starts), index)
        return start

    def step(self, key: jax.Array, state: PyTree, action: Any) -> tuple[PyTree, TimeStep]:
        return env_calls.step(self.env, key, state, action)

    def render(self, state: PyTree) -> Any:
        """Draws the inner env, if it can be drawn."""
        return env_calls.render(self.env, state)

    def _check_open(self, name: str) -> None:
        raise ValueError(
            f"env's resets are computed already, with its present {name}; vary one with no pool"
        )

    def __repr__(self) -> str:
        return f"pool_resets({self.env!r}, {self.size}, seed={self.seed})"


def pool_resets(env: Env, size: int = 1024, *, seed: int = 0) -> Env:
    """Returns an env whose episodes start from one of some resets, which are computed now.

    A compiled loop computes a reset for every env at every step, and keeps it where an episode has
    ended. With a pool, that is only a lookup.

    Args:
        env: A functional env.
        size: How many resets there are.
        seed: The source of their randomness.
    """
    check_size("size", size, high=_MOST_RESETS)
    check_size("seed", seed, low=0)
    if not isinstance(getattr(env, "spec", None), Spec):
        raise TypeError(f"env must be a functional env, such as jaxrl.envs.make gives, got {env!r}")
    # Not `draws.split`: a saved run names its pool by the seed, so these keys may never change.
    return ResetPool(env, _resets(env, jax.random.split(jax.random.key(seed), size)), size, seed)


_resets = jax.jit(jax.vmap(env_calls.reset, (None, 0)))
