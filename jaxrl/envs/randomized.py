"""An env whose numbers are drawn afresh for each episode (Tobin et al., 2017)."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_choice, check_number
from jaxrl.envs import env_calls, registry
from jaxrl.envs.reset_pool import ResetPool
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.types import Env, PyTree, Spec, TimeStep

Draw = Callable[[jax.Array], Any]


class Randomized(Settings):
    """Its state is the pair of the env's state and the episode's numbers, by name."""

    env: Env
    ranges: dict[str, Any]
    functions: tuple[tuple[str, Draw], ...] = static()

    @property
    def spec(self) -> Spec:
        return self.env.spec

    @property
    def render_fps(self) -> float:
        return getattr(self.env, "render_fps", 30)

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        given, functions = _numbers(self.env), dict(self.functions)
        names = sorted([*self.ranges, *functions])
        key, *keys = draws.split(key, 1 + len(names))
        numbers = {}
        for name, own in zip(names, keys, strict=True):
            like = jnp.asarray(given[name])
            drawn = (
                functions[name](own) if name in functions else _within(own, self.ranges[name], like)
            )
            numbers[name] = jnp.broadcast_to(drawn, like.shape).astype(like.dtype)
        inner, timestep = env_calls.reset(_with(self.env, numbers), key)
        return (inner, numbers), timestep

    def step(self, key: jax.Array, state: PyTree, action: Any) -> tuple[PyTree, TimeStep]:
        inner, numbers = state
        inner, timestep = env_calls.step(_with(self.env, numbers), key, inner, action)
        return (inner, numbers), timestep

    def render(self, state: PyTree) -> Any:
        """Draws the inner env, if it can be drawn."""
        return env_calls.render(_with(self.env, state[1]), state[0])


def randomize(env: Env | str, /, **numbers: tuple[Any, Any] | Draw) -> Env:
    """Returns an env that draws some of another's numbers at the start of each episode.

    Args:
        env: A functional env, or a built-in id.
        **numbers: For a field of the env, or of one that it wraps, the least and the most of a
            uniform draw; or a JAX function from a key to a value.
    """
    env = as_arrays(registry.resolve(env))
    if any(isinstance(own, ResetPool) for own in _layers(env)):
        raise ValueError("env's resets are computed already; randomize it before pooling them")
    if not numbers:
        raise TypeError("give a number to draw, as in randomize(env, gravity=(5, 15))")
    given, ranges, functions = _numbers(env), {}, {}
    for name, how in numbers.items():
        check_choice("each number to draw", name, sorted(given))
        if callable(how):
            functions[name] = how
        else:
            ranges[name] = _checked(env, name, how, given[name])
    return Randomized(env, ranges, tuple(sorted(functions.items())))


def _checked(env: Env, name: str, pair: Any, like: Any) -> Any:
    if np.shape(pair) not in ((2,), (2, *like.shape)) or np.any(np.greater(*pair)):
        raise ValueError(f"{name} must be the least and the most, or a function; got {pair!r}")
    check_number(name, np.asarray(pair), integer=like.dtype.kind != "f")
    ends = np.asarray(pair, like.dtype)
    for own in (own for end in ends for own in _layers(_with(env, {name: end}))):
        if isinstance(own, Settings):
            own.validate()
    return ends


def _within(key: jax.Array, ends: Any, like: jax.Array) -> jax.Array:
    if jnp.issubdtype(like.dtype, jnp.floating):
        return draws.uniform(key, like.shape, ends[0], ends[1])
    low, high = jnp.asarray(ends, jnp.int32)
    return low + draws.integers(key, like.shape, high - low + 1)


def _layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        env = getattr(env, "env", None)


def _numbers(env: Env) -> dict[str, Any]:
    """Its leaves, each by its field's name; or if several have that, by its whole path."""
    paths = [path for path, _ in jax.tree.leaves_with_path(env)]
    whole = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
    lasts = [name.rpartition(".")[2] for name in whole]
    names = [last if lasts.count(last) == 1 else x for last, x in zip(lasts, whole, strict=True)]
    return dict(zip(names, jax.tree.leaves(env), strict=True))


def _with(env: Env, numbers: Mapping[str, Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(env), {**_numbers(env), **numbers}.values())
