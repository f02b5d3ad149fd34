"""Where `jaxrl.tune` looks by default. A name means the same in every algorithm."""

import dataclasses
from typing import Any

from jaxrl.settings import is_static

# The least and the most, or a list of choices.
Range = tuple[float, float] | list[Any]

_RANGES: dict[str, Range] = {
    "learning_rate": (1e-4, 1e-2),
    "actor_learning_rate": (1e-4, 1e-2),
    "discount": [0.9, 0.95, 0.98, 0.99, 0.995],
    "weight_decay": (1e-6, 1e-1),
    "dropout": (0.0, 0.3),
    # Rollouts.
    "gae_lambda": (0.8, 1.0),
    "return_lambda": (0.3, 0.95),
    "clip_range": (0.1, 0.4),
    "entropy_weight": (1e-4, 5e-2),
    # Targets and exploration.
    "target_rate": (1e-3, 5e-2),
    "target_period": (10, 1000),
    "epsilon_end": (0.005, 0.2),
    "exploration_noise": (0.03, 0.5),
    "entropy_share": (0.2, 0.9),
    # Keeping near the data.
    "expectile": (0.6, 0.95),
    "inverse_temperature": (0.5, 10.0),
    "conservatism": (0.01, 10.0),
    "cloning_weight": (0.004, 4.0),
    "actor_penalty": (1e-3, 1.0),
    "critic_penalty": (1e-3, 1.0),
    "value_temperature": (1.0, 50.0),
    "divergence_weight": (0.5, 0.95),
}


def search_space(algorithm: Any) -> dict[str, Range]:
    """Returns the ranges that `jaxrl.tune` searches by default, to read or to change.

    Your own algorithm gets those of its settings that have a built-in one's name.
    """
    kind = algorithm.Config if isinstance(algorithm.Config, type) else algorithm.Config()
    numbers = {field.name for field in dataclasses.fields(kind) if not is_static(field)}
    if "target_period" in numbers:  # Its targets are copies.
        numbers.discard("target_rate")
    return {name: own[:] for name, own in _RANGES.items() if name in numbers}
