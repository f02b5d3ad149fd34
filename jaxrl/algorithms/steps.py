"""Gradient steps for a state that has several networks, each with an optimiser of its own."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxrl.types import PyTree


def gradient(loss: Callable[..., Any], params: PyTree, *args: Any) -> tuple[PyTree, Any]:
    """A loss's gradient, and what it returned: its value, or a tuple that starts with that."""

    def objective(params: PyTree) -> tuple[jax.Array, Any]:
        result = loss(params, *args)
        return (result[0] if isinstance(result, tuple) else result), result

    grads, result = jax.grad(objective, has_aux=True)(params)
    return grads, result


def apply(state: Any, name: str, grads: PyTree, rate: Any) -> Any:
    """Has the config's optimiser step one entry of `state.params`."""
    params, optimizer = state.params[name], state.config.optimizer(rate)
    steps, optimizer_state = optimizer.update(grads, state.optimizer_state[name], params)
    return state.replace(
        params=state.params | {name: optax.apply_updates(params, steps)},
        optimizer_state=state.optimizer_state | {name: optimizer_state},
    )
