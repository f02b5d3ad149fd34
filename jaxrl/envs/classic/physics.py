"""What the classic-control envs share."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_number
from jaxrl.settings import Settings


class Physics(Settings):
    """An env whose fields are all physical constants.

    The spec of such an env holds gymnasium's bounds whatever the constants are: a spec is static,
    while the constants can be swept.
    """

    _positive: ClassVar[tuple[str, ...]] = ()

    def validate(self) -> None:
        for field in dataclasses.fields(self):
            is_positive = field.name in self._positive
            check_number(field.name, getattr(self, field.name), above=0 if is_positive else None)


def wrap_angle(angle: jax.Array) -> jax.Array:
    """Maps an angle onto [−π, π]. One that is already there keeps every bit."""
    return angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))
