"""Building an algorithm's networks from its config."""

from collections.abc import Callable
from typing import Any

from flax import linen as nn

from jaxrl.algorithms.parts.actions import action_size
from jaxrl.algorithms.parts.observations import as_read, input_spaces
from jaxrl.networks import MLP
from jaxrl.networks.cnn import with_encoder
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.networks.function import Function
from jaxrl.types import Box, PyTree, Spec

_MEANINGS = {
    "network": "one value per row and action",
    "actor": "the parameters of each row's action",
}


def network(
    config: Any,
    name: str,
    params: PyTree,
    spaces: PyTree,
    outputs: int = 1,
    default: Callable[[tuple[int, ...], int], nn.Module] = MLP,
    types: FeatureTypes | None = None,
) -> Function:
    """The user's network of this name, or `default(config.hidden, outputs)` after any encoder.

    Args:
        config: The config, which need not have a field of that name.
        name: The network's name.
        params: Its weights, or None before its `init`.
        spaces: Those of its argument.
        outputs: How many numbers it gives for each row.
        default: The default network's class.
        types: The fitted types of a table's features.
    """
    if (module := getattr(config, name, None)) is None:
        head, dtype = default(config.hidden, outputs), compute_dtype(config)
        module = with_encoder(head.clone(dtype=dtype) if dtype else head, spaces, dtype)
    return function(config, name, module, params, spaces, outputs, types)


def function(
    config: Any,
    name: str,
    module: nn.Module,
    params: PyTree,
    spaces: PyTree,
    outputs: int,
    types: FeatureTypes | None = None,
) -> Function:
    """Like `network`, for a module that is already chosen."""
    demand = f"{name} must give {_MEANINGS.get(name, 'one value per row')}"
    scale = getattr(config, "scale_observations", False)
    spaces = as_read(spaces, getattr(config, "divide_bytes", None))
    return Function.of(params, module, spaces, scale, outputs, demand, types)


def compute_dtype(config: Any) -> str | None:
    """The `dtype` of default networks: None leaves them in float32."""
    chosen = getattr(config, "compute_dtype", "float32")
    return None if chosen == "float32" else chosen


def actor(config: Any, spec: Spec, params: PyTree, default: Any = MLP) -> Function:
    """From normalised observations to logits, or to continuous actions."""
    outputs = action_size(spec.action)
    return network(config, "actor", params, input_spaces(spec), outputs, default=default)


def critic(config: Any, spec: Spec, params: PyTree, default: Any = MLP) -> Function:
    """From the pair of normalised observations and encoded actions to one value."""
    spaces = input_spaces(spec), Box(-1, 1, (action_size(spec.action),))
    return network(config, "critic", params, spaces, default=default)


def value(config: Any, spec: Spec, params: PyTree, default: Any = MLP) -> Function:
    """From normalised observations to one value."""
    return network(config, "value", params, input_spaces(spec), default=default)
