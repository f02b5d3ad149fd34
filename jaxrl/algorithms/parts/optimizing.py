"""Gradient steps, for a state with one optimiser or with one for each entry of its `params`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxrl._helpers import control
from jaxrl.algorithms.parts import schedules
from jaxrl.networks import statistics
from jaxrl.types import Metrics, PyTree

# Too small to change a float32 step, and large enough for its square not to be 0.
_TINY = 1e-15
# With more parameters than this, joining them costs more copying than it saves operations.
_MOST_JOINED = 50_000


def gradient_step(
    params: PyTree,
    grads: PyTree,
    optimizer: optax.GradientTransformation,
    optimizer_state: optax.OptState,
    *,
    max_grad_norm: Any = None,
    clip_epsilon: float = 1e-6,
    shrink: Any = None,
) -> tuple[PyTree, optax.OptState]:
    """Returns the parameters and the optimiser's state after one step.

    Args:
        params: The parameters.
        grads: The loss's gradient at them.
        optimizer: An optax optimiser. Its rate may be traced.
        optimizer_state: Its state.
        max_grad_norm: If set, the gradient is multiplied by min(this ÷ (its norm + ε), 1).
        clip_epsilon: That ε; by default PyTorch's.
        shrink: If set, every parameter also loses this share of itself: decoupled weight decay.
    """
    reported, grads = grads, statistics.without(grads)
    if max_grad_norm is not None:
        share = max_grad_norm / (optax.tree.norm(jax.tree.map(_off_zero, grads)) + clip_epsilon)
        grads = optax.tree.scale(jnp.minimum(share, 1), grads)
    grads = jax.tree.map(_off_zero, grads)
    changes, optimizer_state = optimizer.update(grads, optimizer_state, params)
    kept = params if shrink is None else optax.tree.scale(1 - shrink, params)
    return statistics.updated(optax.apply_updates(kept, changes), params, reported), optimizer_state


def first_state(config: Any, params: PyTree) -> optax.OptState:
    """That of one optimiser for all parameters."""
    return config.optimizer(config.learning_rate).init(params)


def first_states(config: Any, params: dict[str, PyTree]) -> dict[str, optax.OptState]:
    """Those of an optimiser for each entry."""
    return {name: first_state(config, part) for name, part in params.items()}


def decayed(state: Any, rate: Any = None, curve: Any = schedules.linear) -> Any:
    """A rate, by default `learning_rate`, after the config's decay for the updates so far."""
    config = state.config
    rate = config.learning_rate if rate is None else rate
    if config.decay_updates is None:
        return rate
    return rate * curve(1, config.decay_to, config.decay_updates, state.updates)


def actor_rate(state: Any) -> Any:
    """`actor_learning_rate`, after its decay along a cosine."""
    return decayed(state, state.config.actor_learning_rate, schedules.cosine)


def step(state: Any, grads: PyTree, rate: Any, **options: Any) -> Any:
    """Steps all of `state.params`, with the config's optimiser and clipping."""
    config = state.config
    params, optimizer_state = gradient_step(
        state.params,
        grads,
        config.optimizer(rate),
        state.optimizer_state,
        max_grad_norm=config.max_grad_norm,
        **options,
    )
    return state.replace(params=params, optimizer_state=optimizer_state)


def steps(
    state: Any,
    loss: Callable[..., Any],
    each: PyTree,
    rate: Any,
    until: Callable[[Metrics], jax.Array] | None = None,
) -> tuple[Any, Metrics]:
    """Steps `state.params` down `loss(params, row)` for each row of `each`, in a scan.

    From the first row whose metrics satisfy `until`, nothing changes, and the added metric
    `stopped_share` is 1.

    Returns:
        The state, and the metrics that the loss returns after its value, stacked.
    """
    join, split = _as_one_vector(state.config, state.params)

    def one(learned: Any, row: PyTree) -> tuple[Any, Metrics]:
        grads, metrics = jax.grad(lambda own: loss(split(own), row), has_aux=True)(learned[0])
        now = step(state.replace(params=learned[0], optimizer_state=learned[1]), grads, rate)
        return (now.params, now.optimizer_state), metrics

    def one_unless_stopped(carry: Any, row: PyTree) -> tuple[Any, Metrics]:
        assert until is not None
        learned, metrics = one(carry[0], row)
        stopped = carry[1] | until(metrics)
        learned = jax.tree.map(functools.partial(jnp.where, stopped), carry[0], learned)
        return (learned, stopped), metrics | {"stopped_share": stopped.astype(jnp.float32)}

    learned = join((state.params, state.optimizer_state))
    if until is None:
        learned, metrics = jax.lax.scan(one, learned, each)
    else:
        (learned, _), metrics = jax.lax.scan(one_unless_stopped, (learned, jnp.bool_(False)), each)
    params, optimizer_state = split(learned)
    return state.replace(params=params, optimizer_state=optimizer_state), metrics


def step_entry(state: Any, name: str, grads: PyTree, rate: Any) -> Any:
    """Steps one entry of `state.params`."""
    alone = state.replace(params=state.params[name], optimizer_state=state.optimizer_state[name])
    alone = step(alone, grads, rate)
    return state.replace(
        params=state.params | {name: alone.params},
        optimizer_state=state.optimizer_state | {name: alone.optimizer_state},
    )


def descend(state: Any, name: str, rate: Any, loss: Callable[..., Any], *args: Any) -> Any:
    """Steps one entry of `state.params` down `loss(params, state, *args)`.

    Returns:
        The state, and what the loss returned: its value, or a tuple that starts with that.
    """

    def objective(params: PyTree) -> tuple[jax.Array, Any]:
        result = loss(params, state, *args)
        return (result[0] if isinstance(result, tuple) else result), result

    grads, result = jax.grad(objective, has_aux=True)(state.params[name])
    return step_entry(state, name, grads, rate), result


def delayed(state: Any, step: Callable[[Any], tuple[Any, Metrics]]) -> tuple[Any, Metrics]:
    """Takes a step in the last of every `actor_period` updates. In the others, metrics are NaN."""
    if (period := state.config.actor_period) == 1:
        return step(state)
    step = jax.jit(step)  # So that it is traced once.
    absent = dict.fromkeys(jax.eval_shape(step, state)[1], jnp.float32(jnp.nan))
    is_due = state.updates % period == period - 1
    return control.when(is_due, lambda before: step(before[0]), (state, absent))


def _as_one_vector(config: Any, params: PyTree) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Functions that make each tree like `params` one vector, and that undo it.

    A small network's step costs what its number of operations does, and Adam takes several for
    each array. Another optimiser may treat each array on its own, so there they change nothing.
    """
    leaves, structure = jax.tree.flatten(params)
    size = sum(leaf.size for leaf in leaves)
    is_adam = getattr(config.optimizer, "func", config.optimizer) in (optax.adam, optax.radam)
    is_plain = all(x.dtype == jnp.float32 for x in leaves) and not statistics.are_in(params)
    if not is_adam or not is_plain or size > _MOST_JOINED:
        return (lambda tree: tree), (lambda tree: tree)

    def is_like_params(tree: PyTree) -> bool:
        own: Any = jax.tree.structure(tree)
        return bool(own == structure)

    def join(tree: PyTree) -> PyTree:
        return ravel_pytree(tree)[0] if is_like_params(tree) else tree

    def split(x: jax.Array) -> PyTree:
        return ravel_pytree(params)[1](x) if x.ndim else x

    return (
        functools.partial(jax.tree.map, join, is_leaf=is_like_params),
        functools.partial(jax.tree.map, split),
    )


@jax.custom_jvp
def _off_zero(gradient: jax.Array) -> jax.Array:
    """The same gradient. But where a step is itself differentiated, none of its entries is 0.

    Adam and its kin take the root of a gradient's square, and a root has no slope at 0. So one
    dead unit would make a meta-gradient NaN.
    """
    return gradient


@_off_zero.defjvp
def _off_zero_with_slope(primals: Any, tangents: Any) -> Any:
    (gradient,), (tangent,) = primals, tangents
    return gradient + jnp.where(jnp.abs(gradient) < _TINY, 2 * _TINY, 0), tangent
