"""Refusing self-play to an algorithm that would take the other side's gains for its own."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr


def check_update(update: Callable[..., Any], state: Any, batch: Any) -> None:
    """Checks that what an `update` learns depends on whose turn comes next. It is only traced."""
    traced = jax.make_jaxpr(lambda batch, state: update(state, batch)[0])(batch, state)
    is_read = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))[1]
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batch))
    if not any(read and "next_player" in path for path, read in zip(paths, is_read, strict=False)):
        raise ValueError(
            "this algorithm cannot play itself, as its update never reads batch.next_player. Where "
            "that differs from batch.player, negate the next value, as parts.lambda_returns does; "
            "or give an opponent"
        )
