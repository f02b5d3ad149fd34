"""When a buffer will be ready, which lets a loop plan its rounds."""

from typing import Any

import jax

from jaxrl._helpers.checks import check_size
from jaxrl.types import PyTree


def when_ready(buffer: Any, state: PyTree, count: int) -> tuple[jax.Array, int] | None:
    """What a buffer's method of this name says, or None if it has none that can be believed.

    A subclass that changes `ready` or `add` has not promised what the method that it inherits says.
    """
    for kind in type(buffer).__mro__:
        if "when_ready" in vars(kind):
            answer = buffer.when_ready(state, count)
            return None if answer is None else _checked(answer)
        if vars(kind).keys() & {"ready", "add"}:
            break
    return None


def _checked(answer: Any) -> tuple[jax.Array, int]:
    if not isinstance(answer, tuple) or len(answer) != 2 or not isinstance(answer[1], int):
        raise TypeError(
            "the buffer's when_ready must return (first, period), where period is a Python int; "
            f"got {answer!r}"
        )
    check_size("the period that the buffer's when_ready returns", answer[1])
    return answer
