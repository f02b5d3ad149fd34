"""A policy acting in gymnasium envs, which step on the host."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.trees import stack, take
from jaxrl.envs import calling
from jaxrl.envs.host.live import HostEnvs
from jaxrl.loops.actor import Actor
from jaxrl.loops.policies import as_policy
from jaxrl.settings import as_arrays
from jaxrl.spaces import check_within
from jaxrl.types import Policy, PyTree, Spec, TimeStep, Transition, link


def env_seed(key: jax.Array) -> int:
    """A seed for host envs. Some take only 31 bits, and envs add their index to it."""
    return int(jax.random.bits(key, dtype=jnp.uint32)) >> 2


def first_memory(policy: Policy, num_envs: int) -> PyTree:
    """The policy's first memory, for each env."""
    memory = as_arrays(policy.initial_memory())
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (num_envs, *x.shape)), memory)


def act(
    spec: Spec, policy: Policy, memory: PyTree, keys: jax.Array, shown: TimeStep, first: Any
) -> tuple[PyTree, jax.Array, jax.Array]:
    """`policy.act` for every env, with a fresh memory where an episode starts."""

    def one(memory: PyTree, key: jax.Array, shown: TimeStep, first: jax.Array) -> Any:
        fresh = as_arrays(policy.initial_memory())
        memory = jax.tree.map(lambda a, b: jnp.where(first, a, b), fresh, memory)
        memory, action, log_prob = policy.act(memory, key, shown)
        return as_arrays(memory), calling.action(spec, action), jnp.asarray(log_prob, jnp.float32)

    return jax.vmap(one)(memory, keys, shown, first)


class Pilot:
    """Acts for several envs from the host, and keeps the policy's memory.

    A Policy takes one compiled call per step. A plain function is called as it is, on NumPy
    values, so it need not be traceable; nothing is known of its log-probabilities.
    """

    def __init__(self, spec: Spec, policy: Policy | Callable[..., Any], key: jax.Array) -> None:
        as_policy(policy)  # Refuses what is neither.
        if isinstance(policy, Actor):  # As a function, it would miss the masks and the resets.
            policy = policy._policy
        self._spec, self._memory = spec, None
        self._policy = jax.device_put(policy) if isinstance(policy, Policy) else policy
        self._key = key

    def __call__(
        self, shown: TimeStep, first: NDArray[np.bool_], stream: int, step: int
    ) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
        """Returns actions and log-probabilities. Env i draws by `stream + i` and by `step`."""
        if not isinstance(self._policy, Policy):
            chosen = [self._policy(take(shown.observation, i)) for i in range(len(first))]
            return self._within(np.array([calling.action(self._spec, a, np) for a in chosen])), None
        if self._memory is None:
            self._memory = first_memory(self._policy, len(first))
        place = np.array([stream, step], np.uint32)
        self._memory, action, log_prob = _act(
            self._spec, self._policy, self._memory, self._key, place, shown, first
        )
        return self._within(np.asarray(action)), np.asarray(log_prob)

    def _within(self, actions: NDArray[Any]) -> NDArray[Any]:
        check_within("the policy's action", self._spec.action, actions)
        return actions


@jax.jit
def _act(
    spec: Spec,
    policy: Policy,
    memory: PyTree,
    key: jax.Array,
    place: jax.Array,
    shown: TimeStep,
    first: jax.Array,
) -> tuple[PyTree, jax.Array, jax.Array]:
    streams = place[0] + jnp.arange(len(first), dtype=jnp.uint32)
    keys = jax.vmap(lambda s: jax.random.fold_in(jax.random.fold_in(key, s), place[1]))(streams)
    return act(spec, policy, memory, keys, shown, first)


class Collector:
    """Resets host envs, and turns their steps into turns: one real transition from each env.

    In gymnasium's next-step mode an env may spend a step on a reset, while the others go on. Their
    transitions then wait in queues until it has caught up.

    Attributes:
        shown: What to act on next.
        first: Where that starts an episode.
    """

    def __init__(self, envs: HostEnvs, seed: int) -> None:
        self._envs = envs
        self._queues: list[collections.deque[Transition]] = [
            collections.deque() for _ in range(envs.num_envs)
        ]
        self.shown, self.first = envs.reset(seed), np.ones(envs.num_envs, bool)

    def step(self, action: NDArray[Any], log_prob: Any) -> Transition | None:
        """Steps the envs, and returns a turn unless some env has no transition to give yet."""
        before = self.shown
        after, self.shown, self.first, real = self._envs.step(action)
        rows = link(before, action, log_prob, after)
        if real is None or (real.all() and not any(self._queues)):
            return rows
        for i in np.flatnonzero(real):
            self._queues[i].append(take(rows, i))
        return stack([queue.popleft() for queue in self._queues]) if all(self._queues) else None


def rollout(envs: HostEnvs, policy: Any, key: jax.Array, length: int) -> Transition:
    """See `jaxrl.loops.rollout`."""
    env_key, policy_key = jax.random.split(key)
    pilot, collector = Pilot(envs.spec, policy, policy_key), Collector(envs, env_seed(env_key))
    turns: list[Transition] = []
    step = 0
    while len(turns) < length:
        rows = collector.step(*pilot(collector.shown, collector.first, 0, step))
        turns += [] if rows is None else [rows]
        step += 1
    return stack(turns)


def waves(
    envs: HostEnvs, policy: Any, key: jax.Array, episodes: int | None, max_steps: int
) -> Iterator[Iterator[tuple[Transition, NDArray[np.bool_]]]]:
    """Runs `episodes` episodes, or any number. A wave yields each turn, and which envs count in it.

    The envs start their episodes together, and those that end early idle until the last has ended.
    So each episode has its own seed, and short ones are not favoured.
    """
    env_key, policy_key = jax.random.split(key)
    pilot, seed, count = Pilot(envs.spec, policy, policy_key), env_seed(env_key), envs.num_envs

    def wave(number: int) -> Iterator[tuple[Transition, NDArray[np.bool_]]]:
        shown, first = envs.reset(seed + number), np.ones(count, bool)
        going = number + np.arange(count) < (episodes or np.inf)
        for step in range(max_steps):
            before, (action, log_prob) = shown, pilot(shown, first, number, step)
            after, shown, first, _ = envs.step(action)
            yield link(before, action, log_prob, after), going
            going = going & ~(after.terminated | after.truncated)
            if not going.any():
                break

    return map(wave, range(0, episodes, count) if episodes else itertools.count(0, count))


def play(
    envs: HostEnvs, policy: Any, key: jax.Array, episodes: int, max_steps: int
) -> tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.bool_]]:
    """Returns each episode's return, its length, and whether it terminated."""
    shape = -(-episodes // envs.num_envs), envs.num_envs
    returns, lengths, terminated = np.zeros(shape), np.zeros(shape, np.int32), np.zeros(shape, bool)
    for i, wave in enumerate(waves(envs, policy, key, episodes, max_steps)):
        for rows, going in wave:
            returns[i] += np.where(going, rows.reward, 0)
            lengths[i] += going
            terminated[i] |= going & rows.terminated
    played = lengths > 0
    return returns[played].astype(np.float32), lengths[played], terminated[played]
