"""Gradient steps for a state that has several networks, each with an optimiser of its own."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxrl.types import PyTree


def descend(state: Any, name: str, rate: Any, loss: Callable[..., Any], *args: Any) -> Any:
    """Steps one entry of `state.params` down `loss(params, state, *args)`.

    Returns:
        The state, and what the loss returned: its value, or a tuple that starts with that.
    """

    def objective(params: PyTree) -> tuple[jax.Array, Any]:
        result = loss(params, state, *args)
        return (result[0] if isinstance(result, tuple) else result), result

    grads, result = jax.grad(objective, has_aux=True)(state.params[name])
    return apply(state, name, grads, rate), result


def apply(state: Any, name: str, grads: PyTree, rate: Any) -> Any:
    """Has the config's optimiser step one entry of `state.params`."""
    params, optimizer = state.params[name], state.config.optimizer(rate)
    steps, optimizer_state = optimizer.update(grads, state.optimizer_state[name], params)
    return state.replace(
        params=state.params | {name: optax.apply_updates(params, steps)},
        optimizer_state=state.optimizer_state | {name: optimizer_state},
    )
