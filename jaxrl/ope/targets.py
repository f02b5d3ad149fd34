"""What the evaluated policy would do in each logged row."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.trees import in_pieces
from jaxrl.data import Episodes, columns
from jaxrl.data.episodes import SORTED
from jaxrl.data.fingerprints import Fingerprint
from jaxrl.loops.policies import RandomPolicy, as_policy, notice_edits
from jaxrl.ope.log import checked_probabilities, without_position
from jaxrl.spaces import labels_of, listed
from jaxrl.types import Discrete, Features, Policy, Spec, TimeStep

# The draws that stand in for a distribution that is continuous, or that a policy does not give.
_CONTINUOUS_DRAWS, _DISCRETE_DRAWS = 8, 100


def matched(policy: Any, data: Episodes) -> Episodes:
    """The data, with its features and actions in the order that the policy learned them in."""
    if not isinstance(spec := getattr(policy, "spec", None), Spec) or spec == data.spec:
        return data
    try:
        return data.with_spec(
            dataclasses.replace(spec, masked=data.spec.masked), out_of_bounds="keep"
        )
    except ValueError as error:
        raise ValueError(f"data does not fit the policy: {error}") from None


def mismatches(policy: Any, data: Episodes, fitted: Episodes) -> list[str]:
    """Reasons to think that the policy is not asked what was meant. `fitted` is from `matched`."""
    if isinstance(policy, np.ndarray | jax.Array | list | tuple):
        if SORTED not in data._notes or np.ndim(policy) < 2:
            return []
        return [
            "policy is an array, and the table's rows were sorted into episodes: it must follow "
            "the order of data, and not the table's"
        ]
    return lost_features(data, fitted) if hasattr(policy, "spec") else []


def leaks(learned_from: Fingerprint | None, data: Episodes) -> list[str]:
    """The warning about scoring a policy on rows that it learned from."""
    if learned_from is None or not (share := learned_from.share_in(data)):
        return []
    which = "these rows" if share > 0.995 else f"about {share:.0%} of these rows"
    return [
        f"the policy learned from {which}, so its estimates are too high: it may have memorised "
        "their luck. Score it on other episodes, as from data.split"
    ]


def lost_features(data: Episodes, fitted: Episodes) -> list[str]:
    """Doubts about the features that a policy reads, but finds missing in `fitted`."""
    own, wanted = data.spec.observation, fitted.spec.observation
    if not (isinstance(own, Features) and isinstance(wanted, Features)):
        return []
    before = dict(zip(own.names, np.isnan(data.observation).mean(axis=0), strict=True))
    after = dict(zip(wanted.names, np.isnan(fitted.observation).mean(axis=0), strict=True))
    warnings = []
    if absent := [name for name, share in after.items() if share == 1]:
        warnings.append(f"the policy reads {listed(absent)}, of which the data has no known value")
    for name in [name for name in after if name not in absent]:
        if (share := after[name] - before[name]) > 0.05:
            warnings.append(
                f"{name} has a label that the policy never saw in {share:.0%} of the rows"
            )
    return warnings


def choices(policy: Any, data: Episodes, key: jax.Array) -> NDArray[Any]:
    """Probabilities, of shape (rows, actions); or continuous actions, (rows, draws, entries)."""
    space, mask, policy = data.spec.action, data.mask, _named(policy, data)
    if isinstance(policy, np.ndarray | jax.Array | list | tuple):
        found = _from_array(np.asarray(policy, np.float64), data)
    else:
        notice_edits(policy := as_policy(policy), data.spec)
        found = asked(policy, data, key)

    if not isinstance(space, Discrete):
        found = found.reshape(*found.shape[:2], -1)
        if (row := columns.first(np.asarray(~np.isfinite(found).all(axis=(1, 2))))) is not None:
            raise ValueError(f"policy gives the action {found[row, 0]} at row {row}")
        return found
    if found.shape[1:] != (space.n,):
        raise ValueError(f"policy has {found.shape[1]} actions, but data has {space}")
    found = checked_probabilities("the policy's distribution over the data's actions", found)
    if mask is not None and (row := columns.first((found * ~mask).sum(axis=1) > 0)) is not None:
        label = labels_of(space)[np.argmax(found[row] * ~mask[row])]
        raise ValueError(f"policy may take the action {label} at row {row}, where it is impossible")
    return found


def log_densities(policy: Any, data: Episodes, draws: NDArray[Any]) -> NDArray[np.float64] | None:
    """The policy's log-density of each logged action, or None if it has none, given its draws."""
    policy = _named(policy, data)
    is_random = isinstance(policy, Policy) and (draws != draws[:, :1]).any()
    if not is_random or type(policy).distribution is Policy.distribution:
        return None
    found = in_pieces(functools.partial(_log_density, policy), (_shown(data), data.action))
    return np.nan_to_num(np.asarray(found, np.float64), nan=-np.inf, neginf=-np.inf)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def _log_density(policy: Policy, row: tuple[TimeStep, jax.Array]) -> jax.Array:
    return policy.distribution(policy.initial_memory(), row[0]).log_prob(row[1])


def _named(policy: Any, data: Episodes) -> Any:
    if not isinstance(policy, str):
        return policy
    if policy != "uniform":
        raise ValueError(f"policy must be 'uniform' if it is a word, got {policy!r}")
    return RandomPolicy(data.spec)


def _shown(data: Episodes) -> TimeStep:
    reward, never = np.zeros(data.steps, np.float32), np.zeros(data.steps, bool)
    if data.reward is not None:
        reward = np.roll(data.reward, 1)
        reward[data.starts] = 0
    return TimeStep(data.observation, reward, never, never, data.mask)


def _from_array(array: NDArray[np.float64], data: Episodes) -> NDArray[np.float64]:
    space = data.spec.action
    shape = (space.n,) if isinstance(space, Discrete) else space.shape
    array = without_position(array) if isinstance(space, Discrete) else array
    if array.shape not in (shape, (data.steps, *shape)):
        kind = "probabilities" if isinstance(space, Discrete) else "actions"
        raise ValueError(
            f"policy has shape {array.shape}, but {kind} need {(data.steps, *shape)}, or {shape}"
        )
    array = np.broadcast_to(array, (data.steps, *shape))
    return array if isinstance(space, Discrete) else array[:, None]


def asked(policy: Policy, data: Episodes, key: jax.Array) -> NDArray[Any]:
    """A Policy's probabilities in each row, or its draws of continuous actions, unchecked."""
    if jax.tree.leaves(policy.initial_memory()):
        raise ValueError(
            "policy has a memory, and the estimators need one that acts on the observation alone"
        )
    ask = functools.partial(_ask, data.spec, policy, key)
    return np.asarray(in_pieces(ask, (np.arange(data.steps), _shown(data))))


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, None, 0))
def _ask(spec: Spec, policy: Policy, key: jax.Array, row: tuple[jax.Array, TimeStep]) -> jax.Array:
    (index, shown), space, memory = row, spec.action, policy.initial_memory()

    def sampled(count: int) -> jax.Array:
        keys = draws.keys(key, index, count)
        actions = jax.vmap(lambda key: policy.act(memory, key, shown)[1])(keys)
        if actions.shape[1:] != space.shape:
            raise ValueError(f"policy gives actions of shape {actions.shape[1:]}, not of {space}")
        return actions

    if not isinstance(space, Discrete):
        return sampled(_CONTINUOUS_DRAWS)
    if type(policy).distribution is Policy.distribution:
        return jax.nn.one_hot(sampled(_DISCRETE_DRAWS) - space.start, space.n).mean(axis=0)
    distribution: Any = policy.distribution(memory, shown)
    if hasattr(distribution, "probs"):
        return jnp.asarray(distribution.probs)
    return jnp.exp(jax.vmap(distribution.log_prob)(space.start + jnp.arange(space.n)))
