"""Pytrees with a leading axis, of envs or of seeds."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def take(tree: Any, index: Any) -> Any:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[Any]) -> Any:
    """Joins pytrees along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)
