"""Initialising and calling a Flax module that a user may have written."""

import functools
import inspect
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.networks import statistics
from jaxrl.types import PyTree

# The argument by which a network switches dropout and BatchNorm, and its value during an update.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "deterministic": False,
    "use_running_average": False,
}
_NO_SWITCH = (
    "must switch BatchNorm off when acting; give its __call__ a `train` argument, and call "
    "BatchNorm with `use_running_average=not train`"
)


def mode(network: nn.Module, training: bool) -> dict[str, Any]:
    """The arguments that switch a network's training mode on or off."""
    module = getattr(network, "nnx_class", network)  # The NNX bridge passes arguments on.
    arguments = inspect.signature(module.__call__).parameters
    return {name: on == training for name, on in _MODE_ARGUMENTS.items() if name in arguments}


def apply(
    network: nn.Module, params: PyTree, batch: PyTree, *, dropout_key: jax.Array | None = None
) -> Any:
    """Calls a network on a batch. It is in training mode if there is a key for dropout."""
    rngs = None if dropout_key is None else {"dropout": dropout_key}
    switch = mode(network, training=dropout_key is not None)
    if statistics.KEY not in params:
        return network.apply({"params": params}, batch, rngs=rngs, **switch)
    weights = dict(params)
    old = weights.pop(statistics.KEY)
    variables = {"params": weights, statistics.KEY: jax.lax.stop_gradient(statistics.running(old))}
    if dropout_key is None:
        return network.apply(variables, batch, **switch)
    if all(x.ndim == 2 and len(x) == 1 for x in jax.tree.leaves(batch)):
        raise ValueError("BatchNorm cannot learn from a batch of one row; use more, or LayerNorm")
    outputs, changed = network.apply(variables, batch, rngs=rngs, mutable=statistics.KEY, **switch)
    statistics.record(old, changed[statistics.KEY])
    return outputs


def init(network: nn.Module, key: jax.Array, batch: PyTree) -> PyTree:
    """Returns a network's first weights, and refuses a network that `apply` cannot call."""
    name = getattr(network, "nnx_class", type(network)).__name__
    params_key, dropout_key = draws.split(key)
    rngs = {"params": draws.hashing(params_key), "dropout": dropout_key}
    try:
        variables = dict(network.init(rngs, batch, **mode(network, training=True)))
    except NotImplementedError:  # It draws something that only JAX's own keys can.
        rngs["params"] = jax.random.clone(params_key)
        variables = dict(network.init(rngs, batch, **mode(network, training=True)))
    params, running = variables.pop("params", None), variables.pop(statistics.KEY, None)
    if variables:
        raise ValueError(
            f"network {name} keeps {sorted(variables)}; only 'params' and 'batch_stats' are "
            "supported"
        )
    if params is None:
        raise ValueError(f"network {name} has no parameters")
    if running is not None:
        if hasattr(network, "nnx_class"):  # The bridge has just moved them by the blank batch.
            running = network.init(rngs, batch, **mode(network, training=False))[statistics.KEY]
        _check_statistics(name, network, running)
        params = {**params, statistics.KEY: running}
    if _is_random_when_acting(network, params, batch):
        raise ValueError(
            f"network {name} draws random numbers when acting; give its __call__ a `train` "
            "argument, and call Dropout with `deterministic=not train`"
        )
    return params


def _check_statistics(name: str, network: nn.Module, running: PyTree) -> None:
    if not mode(network, training=True):
        raise ValueError(f"network {name} {_NO_SWITCH}")
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(running)):
        raise ValueError(f"network {name} has batch_stats that are not floats")


def _is_random_when_acting(network: nn.Module, params: PyTree, batch: PyTree) -> bool:
    shapes = jax.eval_shape(lambda: (params, batch))
    try:
        traced = jax.jit(functools.partial(apply, network)).trace(*shapes)
    except flax.errors.InvalidRngError:
        return True
    except flax.errors.ModifyScopeVariableError:
        raise ValueError(f"network {type(network).__name__} {_NO_SWITCH}") from None
    # The NNX bridge makes up a key instead of raising. Lowering drops the draws that go unused.
    return hasattr(network, "nnx_class") and "threefry" in traced.lower().as_text()
