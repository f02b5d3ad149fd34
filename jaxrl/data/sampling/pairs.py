"""Paired batches: `{"offline": …, "expert": …}`, as imitation learns from."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_key
from jaxrl.data import columns
from jaxrl.data.sampling.samplers import Triple
from jaxrl.networks.pytorch import to_numpy
from jaxrl.types import PyTree, Sampler, Transition

_COLUMNS = ("observation", "next_observation", "next_next_observation", "action")


class PairedSampler(struct.PyTreeNode):
    """Draws a batch from each of two samplers, independently.

    Attributes:
        offline: The sampler of the unlabelled data.
        expert: The sampler of the demonstrations.
    """

    offline: Sampler
    expert: Sampler

    def draw(self, key: jax.Array, step: Any = 0) -> dict[str, PyTree]:
        """The indices of batch number `step`. Use one key for all steps."""
        check_key(key)
        return {
            "offline": self.offline.draw(draws.fold_in(key, 0), step),
            "expert": self.expert.draw(draws.fold_in(key, 1), step),
        }

    def gather(self, indices: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """The two batches at those indices."""
        return {
            "offline": self.offline.gather(indices["offline"]),
            "expert": self.expert.gather(indices["expert"]),
        }

    def sample(self, key: jax.Array, step: Any = 0) -> dict[str, PyTree]:
        """Draws and gathers."""
        return self.gather(self.draw(key, step))


def paired_batch(offline: Any, expert: Any) -> dict[str, Transition]:
    """Converts two batches in the form of the DILO authors' trainer, for `dilo` or `recoil`.

    Each is a dict or a named tuple of NumPy arrays or PyTorch tensors. Its `observations`,
    `actions`, `next_observations`, `next_next_observations`, `is_expert`, and `terminated` or
    `masks` (1 − terminated) are read where it has them, and nothing else is. Discrete actions must
    be integers.

    Returns:
        Two Transitions on the device; or Triples, where there are `next_next_observations`.
    """
    batch = {"offline": _converted("offline", offline), "expert": _converted("expert", expert)}
    on_device: dict[str, Transition] = jax.device_put(batch)
    return on_device


def _converted(name: str, batch: Any) -> Transition:
    batch = batch._asdict() if hasattr(batch, "_asdict") else batch
    if not isinstance(batch, Mapping):
        raise TypeError(f"{name} must be a dict or a named tuple, got {type(batch).__name__}")
    if batch.get("observations") is None:
        raise ValueError(f"{name} has no 'observations', only {list(batch)}")

    def read(reader: Any, key: str, rows: int | None) -> Any:
        value = jax.tree.map(lambda x: to_numpy(x) if hasattr(x, "detach") else x, batch.get(key))
        return None if value is None else reader(f"{name}[{key!r}]", value, rows)

    rows = columns.count(read(columns.read, "observations", None))
    fields = {field: read(columns.read, f"{field}s", rows) for field in _COLUMNS}
    terminated, masks, marks = (
        read(columns.flags, key, rows) for key in ("terminated", "masks", "is_expert")
    )
    if masks is not None:
        if terminated is not None and (row := columns.first(terminated == masks)) is not None:
            raise ValueError(f"{name}['masks'] is not 1 − {name}['terminated'] at row {row}")
        terminated = ~masks
    if terminated is None and fields["next_observation"] is not None:
        raise ValueError(
            f"{name} has next_observations, but neither 'terminated' nor 'masks' (1 − terminated); "
            f"its keys are {list(batch)}"
        )
    fields |= {"terminated": terminated, "extras": None if marks is None else {"is_expert": marks}}
    later = fields.pop("next_next_observation")
    return Transition(**fields) if later is None else Triple(**fields, next_next_observation=later)
