"""Returns as a softmax over evenly spaced values, the atoms (Bellemare et al., 2017)."""

import jax
import jax.numpy as jnp


def projected(atoms: jax.Array, returns: jax.Array, probs: jax.Array) -> jax.Array:
    """Shares each return's probability between the two atoms around it, or gives it to an end."""
    last = len(atoms) - 1
    places = (returns - atoms[0]) * (last / (atoms[-1] - atoms[0]))
    gaps = jnp.clip(places, 0, last)[..., None]
    gaps -= jax.lax.broadcasted_iota(jnp.float32, (*probs.shape, last + 1), probs.ndim)
    return jnp.einsum("...j,...jk->...k", probs, jax.nn.relu(1 - jnp.abs(gaps)))


def clipped_share(atoms: jax.Array, returns: jax.Array, probs: jax.Array) -> jax.Array:
    """How much of the rows' probability lies past the atoms, by over half of their distance."""
    margin = (atoms[1] - atoms[0]) / 2
    is_clipped = (returns < atoms[0] - margin) | (returns > atoms[-1] + margin)
    return jnp.sum(probs * is_clipped, axis=-1).mean()
