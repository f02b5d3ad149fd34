"""An env whose numbers are drawn afresh for each episode (Tobin et al., 2017)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import draws
from jaxrl.envs import env_calls, parameters, registry
from jaxrl.envs.parameters import with_numbers
from jaxrl.envs.wrappers import Wrapper
from jaxrl.settings import as_arrays, static
from jaxrl.types import Env, PyTree, TimeStep

Draw = Callable[[jax.Array], Any]


class Randomized(Wrapper):
    """Its state is the pair of the env's state and the episode's numbers, by name."""

    ranges: dict[str, Any]
    functions: tuple[tuple[str, Draw], ...] = static()

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        given, functions = parameters.numbers(self.env), dict(self.functions)
        names = sorted([*self.ranges, *functions])
        key, *keys = draws.split(key, 1 + len(names))
        numbers = {}
        for name, own in zip(names, keys, strict=True):
            like = jnp.asarray(given[name])
            drawn = (
                functions[name](own) if name in functions else _within(own, self.ranges[name], like)
            )
            numbers[name] = jnp.broadcast_to(drawn, like.shape).astype(like.dtype)
        inner, timestep = env_calls.reset(with_numbers(self.env, numbers), key)
        return (inner, numbers), timestep

    def step(self, key: jax.Array, state: PyTree, action: Any) -> tuple[PyTree, TimeStep]:
        inner, numbers = state
        inner, timestep = env_calls.step(with_numbers(self.env, numbers), key, inner, action)
        return (inner, numbers), timestep

    def _check_open(self, name: str) -> None:
        if name in (own.rpartition(".")[2] for own in (*self.ranges, *dict(self.functions))):
            raise ValueError(
                f"env draws its {name} for each episode, so that can have no one value"
            )

    def render(self, state: PyTree) -> Any:
        """Draws the inner env, if it can be drawn."""
        return env_calls.render(with_numbers(self.env, state[1]), state[0])


def randomize(env: Env | str, /, **numbers: tuple[Any, Any] | Draw) -> Env:
    """Returns an env that draws some of another's numbers at the start of each episode.

    Args:
        env: A functional env, or a built-in id.
        **numbers: For a field of the env, or of one that it wraps, the least and the most of a
            uniform draw; or a JAX function from a key to a value.
    """
    env = as_arrays(registry.resolve(env))
    if not numbers:
        raise TypeError("give a number to draw, as in randomize(env, gravity=(5, 15))")
    ranges, functions = {}, {}
    for name, how in numbers.items():
        like = parameters.number(env, name)
        if callable(how):
            functions[name] = how
        else:
            ranges[name] = _checked(env, name, how, like)
    return Randomized(env, ranges, tuple(sorted(functions.items())))


def _checked(env: Env, name: str, pair: Any, like: Any) -> Any:
    if np.shape(pair) not in ((2,), (2, *like.shape)) or np.any(np.greater(*pair)):
        raise ValueError(f"{name} must be the least and the most, or a function; got {pair!r}")
    return parameters.checked(env, name, pair)


def _within(key: jax.Array, ends: Any, like: jax.Array) -> jax.Array:
    if jnp.issubdtype(like.dtype, jnp.floating):
        return draws.uniform(key, like.shape, ends[0], ends[1])
    low, high = jnp.asarray(ends, jnp.int32)
    return low + draws.integers(key, like.shape, high - low + 1)
