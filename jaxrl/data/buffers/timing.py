"""When a buffer will be ready, which lets a loop plan its rounds."""

from typing import Any

import jax

from jaxrl.types import PyTree


def when_ready(buffer: Any, state: PyTree, count: int) -> tuple[jax.Array, int] | None:
    """What a buffer's method of this name says, or None if it has none that can be believed.

    A subclass that changes `ready` or `add` has not promised what the method that it inherits says.
    """
    for kind in type(buffer).__mro__:
        if "when_ready" in vars(kind):
            answer: tuple[jax.Array, int] | None = buffer.when_ready(state, count)
            return answer
        if vars(kind).keys() & {"ready", "add"}:
            break
    return None
