"""Gradient steps, by one optimiser or by one for each entry of `params`, and Polyak updates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxrl._helpers import control, platforms, schedules
from jaxrl.algorithms.parts.states import AnyState
from jaxrl.networks import statistics
from jaxrl.types import Metrics, PyTree

# Too small to change a float32 step, and large enough for its square not to be 0.
_TINY = 1e-15
# With more parameters than this, joining them costs more copying than it saves operations.
_MOST_JOINED = 50_000


def gradient(loss: Callable[..., Any], params: PyTree, *args: Any) -> tuple[PyTree, Any, PyTree]:
    """Differentiates `loss(params, *args)`, which returns a value or a tuple that starts with one.

    Returns:
        The gradient; what the loss returned; and `params`, in which the running statistics of a
        built-in algorithm's networks, such as BatchNorm's, have moved. Take the step from those.
    """

    def objective(params: PyTree) -> tuple[jax.Array, Any]:
        result, moved = statistics.recorded(lambda own: loss(own, *args), params)
        return (result[0] if isinstance(result, tuple) else result), (result, moved)

    grads, (result, moved) = jax.grad(objective, has_aux=True)(params)
    return grads, result, statistics.mapped(lambda _, new: new, params, moved)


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

    Running statistics among the parameters stay as they are.

    Args:
        params: The parameters.
        grads: The loss's gradient at them.
        optimizer: An optax optimiser. Its rate may be traced.
        optimizer_state: Its state.
        max_grad_norm: If set, the gradient is multiplied by min(this ÷ (its norm + ε), 1).
        clip_epsilon: That ε; by default PyTorch's.
        shrink: If set, every parameter also loses this share of itself: decoupled weight decay.
    """
    grads = statistics.mapped(optax.tree.zeros_like, grads)
    if max_grad_norm is not None:
        share = max_grad_norm / (optax.tree.norm(jax.tree.map(_off_zero, grads)) + clip_epsilon)
        grads = optax.tree.scale(jnp.minimum(share, 1), grads)
    grads = jax.tree.map(_off_zero, grads)
    changes, optimizer_state = optimizer.update(grads, optimizer_state, params)
    kept = params if shrink is None else optax.tree.scale(1 - shrink, params)
    stepped = statistics.mapped(lambda _, old: old, optax.apply_updates(kept, changes), params)
    return stepped, optimizer_state


def init(state: AnyState, params: PyTree) -> AnyState:
    """The state with these weights, and one optimiser for them all."""
    optimizer = state.config.optimizer(state.config.learning_rate)
    return state.replace(params=params, optimizer_state=optimizer.init(params))


def init_each(state: AnyState, params: dict[str, PyTree]) -> AnyState:
    """The state with these weights, and an optimiser for each entry."""
    each = {name: init(state, part).optimizer_state for name, part in params.items()}
    return state.replace(params=params, optimizer_state=each)


def learning_rate(state: Any, rate: Any = None) -> Any:
    """A rate, by default the config's, after its decay over the updates so far."""
    config = state.config
    rate = config.learning_rate if rate is None else rate
    if config.decay_updates is None:
        return rate
    return rate * schedules.linear(1, config.decay_to, config.decay_updates, state.updates)


def actor_learning_rate(state: Any) -> Any:
    """The config's, after its decay, and then the actor's own along a cosine."""
    config = state.config
    rate = learning_rate(state, config.actor_learning_rate)
    if config.actor_decay_updates is None:
        return rate
    return rate * schedules.cosine(1, config.decay_to, config.actor_decay_updates, state.updates)


def step(
    state: AnyState, name: str | None, rate: Any, params: PyTree, grads: PyTree, **options: Any
) -> AnyState:
    """Steps from `params`, which are the entry of this name in the state's, or with None all."""
    config, moments = state.config, state.optimizer_state
    params, own = gradient_step(
        params,
        grads,
        config.optimizer(rate),
        moments if name is None else moments[name],
        max_grad_norm=config.max_grad_norm,
        **options,
    )
    if name is None:
        return state.replace(params=params, optimizer_state=own)
    return state.replace(
        params=state.params | {name: params}, optimizer_state=moments | {name: own}
    )


def descend(
    state: AnyState, name: str | None, rate: Any, loss: Any, *args: Any, **options: Any
) -> tuple[AnyState, Any]:
    """Takes such a step down `loss(params, state, *args)`, and returns its result too."""
    params = state.params if name is None else state.params[name]
    grads, result, params = gradient(loss, params, state, *args)
    return step(state, name, rate, params, grads, **options), result


def descend_critics(
    state: AnyState, names: Sequence[str], rate: Any, loss: Any, keys: Sequence[Any], *args: Any
) -> tuple[AnyState, Metrics, Metrics]:
    """Steps each critic down `loss(params, state, *args, its key)`, which gives its values too.

    Returns:
        The state, and by name the critics' losses and their values.
    """
    found = platforms.side_by_side(
        lambda params, key: gradient(loss, params, state, *args, key),
        [state.params[name] for name in names],
        keys,
    )
    losses, values = {}, {}
    for name, (grads, result, params) in zip(names, found, strict=True):
        state, (losses[name], values[name]) = step(state, name, rate, params, grads), result
    return state, losses, values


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
        grads, (_, metrics), params = gradient(lambda own: loss(split(own), row), learned[0])
        now = step(state.replace(optimizer_state=learned[1]), None, rate, params, grads)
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


def delayed(state: Any, step: Callable[[Any], tuple[Any, Metrics]]) -> tuple[Any, Metrics]:
    """Takes a step in the last of every `actor_period` updates. In the others, metrics are NaN."""
    period = state.config.actor_period
    if isinstance(period, int) and period == 1:
        return step(state)
    step = jax.jit(step)  # So that it is traced once.
    absent = dict.fromkeys(jax.eval_shape(step, state)[1], jnp.float32(jnp.nan))
    is_due = state.updates % period == period - 1
    return control.when(is_due, lambda before: step(before[0]), (state, absent))


def polyak_update(target: PyTree, params: PyTree, rate: Any) -> PyTree:
    """Moves `target` a share `rate` of the way to `params`."""
    return optax.tree.cast_like(optax.incremental_update(params, target, rate), target)


def update_targets(state: Any, params: dict[str, PyTree] | None = None) -> Any:
    """The state with each target `target_rate` of the way to the network of its name."""
    networks = {name: (params or state.params)[name] for name in state.target_params}
    moved = polyak_update(state.target_params, networks, state.config.target_rate)
    return state.replace(target_params=moved)


@jax.custom_jvp
def polyak_updates(target: PyTree, params: PyTree, rate: Any, times: jax.Array) -> PyTree:
    """Makes `polyak_update` so many times, which may be 0."""

    def by_looping(target: PyTree, params: PyTree, rate: Any, times: jax.Array) -> PyTree:
        return jax.lax.fori_loop(0, times, lambda _, own: polyak_update(own, params, rate), target)

    # Most steps move nothing. On a CPU, a loop of no trips then saves a pass over the weights;
    # an accelerator would have to stop to learn the number of trips.
    arguments = target, params, rate, times
    return jax.lax.platform_dependent(*arguments, cpu=by_looping, default=_at_once)


def _at_once(target: PyTree, params: PyTree, rate: Any, times: jax.Array) -> PyTree:
    often = 1 - (1 - rate) ** jnp.maximum(times, 2)
    return polyak_update(target, params, jnp.where(times > 1, often, times * rate))


# A loop of unknown length has no reverse-mode gradient.
polyak_updates.defjvp(lambda primals, tangents: jax.jvp(_at_once, primals, tangents))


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
