"""What is done otherwise on an accelerator, where a small kernel costs about its launch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers.trees import take


def has_accelerator() -> bool:
    """Whether JAX computes on one by default."""
    return jax.default_backend() != "cpu"


def side_by_side(function: Callable[..., Any], *lists: Sequence[Any]) -> list[Any]:
    """`map`, over pytrees of one form. An accelerator takes all in the same kernels.

    A CPU would lose by that, and would pay for tracing both forms with `platform_dependent`.
    """
    if len(lists[0]) == 1 or not has_accelerator():
        return list(map(function, *lists))
    stacked = (jax.tree.map(lambda *each: jnp.stack(each), *trees) for trees in lists)
    results = jax.vmap(function)(*stacked)
    return [take(results, i) for i in range(len(lists[0]))]
