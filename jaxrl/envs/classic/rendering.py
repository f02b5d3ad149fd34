"""Pictures of the built-in envs, drawn on the host."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.extras import need

_CELL = 64


def classic(id: str, state: jax.Array, **attributes: Any) -> NDArray[np.uint8]:
    """Has gymnasium's env of this id draw a state, after setting some of its attributes."""
    need("pygame", "pictures of the classic-control envs", "video")
    import gymnasium

    painter: Any = gymnasium.make(id, render_mode="rgb_array").unwrapped
    vars(painter).update({name: float(value) for name, value in attributes.items()})
    painter.state, painter.last_u = np.asarray(state, np.float64), None
    # It is not closed: that would shut pygame down, and with it any window that shows the frames.
    return np.ascontiguousarray(painter.render())


def grid(heat: NDArray[Any], marked: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Cells that go from white to red as `heat` goes from 0 to 1, with a dot where `marked`."""
    white, red = np.array([245, 245, 245]), np.array([200, 40, 40])
    colours = white + np.clip(heat, 0, 1)[..., None] * (red - white)
    picture = np.kron(colours, np.ones((_CELL, _CELL, 1)))
    y, x = np.abs(np.indices((_CELL, _CELL)) - (_CELL - 1) / 2)
    picture[np.kron(marked, np.hypot(x, y) < _CELL / 6)] = (30, 60, 120)
    picture[np.tile(np.maximum(x, y) > _CELL / 2 - 2, heat.shape)] = 255
    return picture.astype(np.uint8)
