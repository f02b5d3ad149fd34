"""What DILO and ReCOIL share: two datasets, twin values, and weighted cloning."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers import draws
from jaxrl.algorithms.parts.batches import check_rows, check_shape
from jaxrl.algorithms.parts.networks import Model
from jaxrl.data import Episodes, PairedSampler
from jaxrl.data.mixtures import aligned, as_read
from jaxrl.types import Metrics, PyTree, Spec, Transition

Batch = Mapping[str, Transition]

PARTS = ("offline", "expert")
# `diagnose` speaks above this share of weights at the cap, and above this effective share.
NEARLY_ALL, NEARLY_EQUAL = 0.9, 0.99


def checked_data(name: str, data: Any, datasets: Mapping[str, str]) -> dict[str, Episodes]:
    """The two datasets with one spec, each with what the algorithm's `DATASETS` asks of it."""
    if not isinstance(data, Mapping) or data.keys() != set(PARTS):
        raise TypeError(f'{name} needs data={{"offline": …, "expert": …}}, got {_shown(data)}')
    parts = aligned("data", as_read({part: data[part] for part in PARTS}, datasets))
    for part in PARTS:
        if datasets[part] == "actions" and parts[part].action is None:
            hint = "; dilo learns from observations alone" if part == "expert" else ""
            raise ValueError(f"data[{part!r}] has no actions, which {name} needs{hint}")
    return parts


def paired(data: Mapping[str, Episodes], **samplers: Callable[[Episodes], Any]) -> PairedSampler:
    """Makes each part's sampler, and has an error say which part it is about."""
    made = {}
    for part in PARTS:
        try:
            made[part] = samplers[part](data[part])
        except ValueError as error:
            raise ValueError(re.sub("^data", f"data[{part!r}]", str(error))) from None
    return PairedSampler(**made)


def _shown(parts: Any) -> str:
    return f"the keys {list(parts)}" if isinstance(parts, Mapping) else type(parts).__name__


def checked_batch(spec: Spec, batch: Any, **needs: Collection[str]) -> Batch:
    """Checks a paired batch, each part for the fields that are named for it."""
    if not isinstance(batch, Mapping) or batch.keys() != set(PARTS):
        raise TypeError(
            'batch must be {"offline": …, "expert": …}, as from the algorithm\'s sampler or '
            f"jaxrl.data.paired_batch; got {_shown(batch)}"
        )
    return {part: check_rows(f"batch[{part!r}]", spec, batch[part], needs[part]) for part in PARTS}


def by_mark(offline: Transition, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The means over the rows with `is_expert` and without it. An empty group's is NaN."""
    marks = offline.extras.get("is_expert") if isinstance(offline.extras, Mapping) else None
    if marks is None:
        return jnp.float32(jnp.nan), values.mean()
    check_shape("batch['offline'].extras['is_expert']", marks, values.shape)
    marks = marks.astype(bool)
    return values.mean(where=marks), values.mean(where=~marks)


def side_by_side(twins: list[Model], *inputs: PyTree, dropout_key: Any) -> jax.Array:
    """Each network's one value per row, along a new first axis."""
    keys = [None if dropout_key is None else draws.fold_in(dropout_key, i) for i in range(2)]
    return jnp.stack([one(*inputs, key=key)[..., 0] for one, key in zip(twins, keys, strict=True)])


def relative_scores(
    config: Any, value: jax.Array, advantage: jax.Array, rows: int | None = None
) -> jax.Array:
    """Returns z(value) + κ · z(advantage), where z standardises by the first `rows`, or by all."""

    def z(x: jax.Array) -> jax.Array:
        return (x - x[:rows].mean()) / (x[:rows].std() + 1e-6)

    return z(value) + config.advantage_weight * z(advantage)


def capped_weights(config: Any, scores: jax.Array) -> jax.Array:
    """Returns min(exp(inverse temperature · score), the cap)."""
    return jnp.minimum(jnp.exp(config.inverse_temperature * scores), config.max_weight)


def weight_metrics(config: Any, weights: jax.Array) -> Metrics:
    """The share of weights at the cap, and the effective sample size as a share of the rows."""
    relative = weights / weights.max()
    effective = relative.mean() ** 2 / jnp.square(relative).mean()
    return {
        "capped_share": jnp.mean(weights >= config.max_weight, dtype=jnp.float32),
        "effective_share": jnp.where(weights.max() == 0, 0, effective),
    }


def weight_findings(config: Any, metrics: Mapping[str, Any]) -> list[str]:
    """A finding if the weights tell no rows apart."""
    rescale = 'use weighting="relative", or ' if config.weighting == "absolute" else ""
    alike = "so the policy clones all the offline data alike"
    if metrics["capped_share"] > NEARLY_ALL:
        remedy = f"{rescale}lower config.inverse_temperature" if rescale else "raise that cap"
        return [f"over {NEARLY_ALL:.0%} of the weights are at config.max_weight, {alike}; {remedy}"]
    if metrics["effective_share"] > NEARLY_EQUAL:
        return [f"the weights are nearly equal, {alike}; {rescale}raise config.inverse_temperature"]
    if metrics["effective_share"] == 0:
        return [
            f"all weights are 0, so the policy learns nothing; {rescale}lower "
            "config.inverse_temperature"
        ]
    return []
