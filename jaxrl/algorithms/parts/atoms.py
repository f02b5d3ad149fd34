"""Returns as a softmax over evenly spaced values, the atoms (Bellemare et al., 2017)."""

import jax
import jax.numpy as jnp


def projected(atoms: jax.Array, returns: jax.Array, probs: jax.Array) -> jax.Array:
    """Shares each return's probability between the two atoms around it, or gives it to an end."""
    last = len(atoms) - 1
    places = jnp.clip((returns - atoms[0]) * (last / (atoms[-1] - atoms[0])), 0, last)
    below = jnp.clip(places.astype(jnp.int32), 0, last - 1)
    upper = probs * (places - below)

    def one(below: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
        return jnp.zeros_like(atoms).at[below].add(lower).at[below + 1].add(upper)

    return jnp.asarray(
        jnp.vectorize(one, signature="(k),(k),(k)->(k)")(below, probs - upper, upper)
    )


def clipped_share(atoms: jax.Array, returns: jax.Array, probs: jax.Array) -> jax.Array:
    """How much of the rows' probability lies past the atoms, by over half of their distance."""
    margin = (atoms[1] - atoms[0]) / 2
    is_clipped = (returns < atoms[0] - margin) | (returns > atoms[-1] + margin)
    return jnp.sum(probs * is_clipped, axis=-1).mean()
