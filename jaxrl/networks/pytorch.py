"""Weight exchange with PyTorch. It needs no `torch` import."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from numpy.typing import NDArray

from jaxrl.networks import statistics
from jaxrl.types import PyTree

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_TORCH_STATISTICS = {"mean": "running_mean", "var": "running_var"}


def to_state_dict(
    params: PyTree, *, names: Mapping[str, str] | None = None
) -> dict[str, NDArray[Any]]:
    """Converts Flax parameters to a PyTorch `state_dict` of NumPy arrays.

    Linear, convolution, normalisation and embedding layers are covered. Load the result with
    `model.load_state_dict({k: torch.from_numpy(v) for k, v in state_dict.items()})`.

    Args:
        params: One network's parameters, such as `state.params`, with no seed axis.
        names: PyTorch's name for each layer whose Flax name differs, such as `{"0": "fc1"}`.
            The names of nested layers are joined by dots.
    """
    return {
        key: np.transpose(np.asarray(value), _torch_axes(path, value)).copy(order="C")
        for key, (path, value) in _by_torch_key(params, names).items()
    }


def from_state_dict(
    state_dict: Mapping[str, Any], like: PyTree, *, names: Mapping[str, str] | None = None
) -> PyTree:
    """Converts a PyTorch `state_dict` to Flax parameters.

    Args:
        state_dict: Tensors or arrays by name.
        like: Parameters with the wanted structure, shapes and dtypes, such as `state.params`.
        names: As for `to_state_dict`.

    Raises:
        ValueError: If an entry is missing, left over or of the wrong shape.
    """
    wanted = _by_torch_key(like, names)
    state_dict = {k: v for k, v in state_dict.items() if not k.endswith("num_batches_tracked")}
    if wanted.keys() != state_dict.keys():
        raise ValueError(
            f"state_dict lacks {sorted(wanted.keys() - state_dict.keys())} and has no place for "
            f"{sorted(state_dict.keys() - wanted.keys())}; if the layers are named differently, "
            "pass names={flax_name: torch_name}"
        )
    params = traverse_util.flatten_dict(like)
    for key, (path, template) in wanted.items():
        value, axes = to_numpy(state_dict[key]), _torch_axes(path, template)
        expected = tuple(template.shape[axis] for axis in axes)
        if value.shape != expected:
            raise ValueError(f"state_dict[{key!r}] has shape {value.shape}, expected {expected}")
        params[path] = jnp.array(value.transpose(np.argsort(axes)).copy(), template.dtype)
    return traverse_util.unflatten_dict(params)


def _by_torch_key(
    params: PyTree, names: Mapping[str, str] | None
) -> dict[str, tuple[tuple[str, ...], Any]]:
    names = names or {}
    flat = traverse_util.flatten_dict(params)
    layers = set(map(_layer, flat))
    if unknown := names.keys() - layers:
        raise ValueError(f"names has {sorted(unknown)}, but the layers are {sorted(layers)}")
    entries = {}
    for path, value in flat.items():
        layer, leaves = _layer(path), _TORCH_STATISTICS if statistics.KEY in path else _TORCH_NAMES
        key = ".".join(filter(None, [names.get(layer, layer), leaves.get(path[-1], path[-1])]))
        if key in entries:
            raise ValueError(f"names gives two parameters the name {key!r}")
        entries[key] = path, value
    return entries


def _layer(path: tuple[str, ...]) -> str:
    return ".".join(part for part in path[:-1] if part != statistics.KEY)


def _torch_axes(path: tuple[str, ...], value: Any) -> tuple[int, ...]:
    """Flax kernels are (*window, in, out), and PyTorch's are (out, in, *window)."""
    rank = len(value.shape)
    return (rank - 1, rank - 2, *range(rank - 2)) if path[-1] == "kernel" else tuple(range(rank))


def to_numpy(value: Any) -> NDArray[Any]:
    """A tensor or an array, on the host."""
    if hasattr(value, "detach"):  # A tensor: it may be on a GPU, or bfloat16, which NumPy lacks.
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    return np.asarray(value)
