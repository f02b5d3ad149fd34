"""How much one call may ask for. The manual's page on training has the table."""

from typing import Any

from jaxrl._helpers.checks import INT32_MAX, check_size

LIMITS = {
    "num_envs": 2**20,
    "seeds": 100_000,
    "episodes": 10_000_000,
    "workers": 256,
    "eval_episodes": 1_000_000,
}
# Gymnasium envs that jaxrl makes itself, each a Python object, for all members together.
HOST_ENVS = 20_000


def check_count(name: str, value: Any, low: int = 1) -> None:
    """Checks an integer argument against the limit for its name."""
    check_size(name, value, low, LIMITS.get(name, INT32_MAX))


def check_host_envs(count: int, asked_by: str) -> None:
    """Refuses to make too many gymnasium envs."""
    if count > HOST_ENVS:
        raise ValueError(
            f"{asked_by} asks for {count:,} gymnasium envs, and the limit is {HOST_ENVS:,}; "
            "lower it, or pass a vector env"
        )
