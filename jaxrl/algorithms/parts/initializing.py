"""What every algorithm's `init` does around building its state."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_scalars
from jaxrl.algorithms.parts import teams
from jaxrl.settings import as_arrays
from jaxrl.spaces import Spec, check_spec

_Init = TypeVar("_Init", bound=Callable[..., Any])


def initializer(build: _Init) -> _Init:
    """Checks the arguments of an `init(key, spec, config: Config)`, and compiles it.

    Each array of the state gets a fixed dtype and memory of its own, as donating it needs. So
    `build` may use one array twice, as for a network and its target.
    """
    kind = build.__annotations__["config"]

    @jax.jit
    def first_state(key: jax.Array, spec: Spec, config: Any) -> Any:
        return jax.tree.map(jnp.copy, as_arrays(build(key, spec, config)))

    @functools.wraps(build)
    def init(key: jax.Array, spec: Spec, config: Any) -> Any:
        if not isinstance(config, kind):
            name = kind.__module__.rpartition(".")[2]
            article = "an" if name[0] in "aeiou" else "a"
            raise TypeError(f"config must be {article} {name}.Config, got {config!r}")
        check_spec(spec)
        teams.check(config, spec)
        check_scalars("config", config)
        return first_state(key, spec, as_arrays(config))

    return cast(_Init, init)
