"""A policy acting in gymnasium envs, which step on the host."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.trees import padded, stack, take
from jaxrl.envs import env_calls
from jaxrl.envs.host import conventions, games
from jaxrl.envs.host.live import HostEnvs
from jaxrl.loops.actor import Actor
from jaxrl.loops.policies import Choice, as_policy, choose, for_env
from jaxrl.settings import as_arrays
from jaxrl.spaces import check_within
from jaxrl.types import Policy, PyTree, Spec, TimeStep, Transition

# An episode this long earns a warning, if it could go on for several times as long.
_LONG = 5000
_ENDLESS = (
    "env has no time limit, and no episode has ended in {:,} steps, so each may run on to {:,}. "
    "Wrap it in gymnasium.wrappers.TimeLimit, or lower max_steps (in train, eval_max_steps)"
)


def env_seed(key: jax.Array) -> int:
    """A seed for host envs. Some take only 31 bits, and envs add their index to it."""
    return int(draws.bits(key, ())) >> 2


def first_memory(policy: Policy, num_envs: int) -> PyTree:
    """The policy's first memory, for each env."""
    memory = as_arrays(policy.initial_memory())
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (num_envs, *x.shape)), memory)


def act(
    spec: Spec, policy: Policy, memory: PyTree, keys: jax.Array, shown: TimeStep, first: Any
) -> tuple[PyTree, Choice]:
    """`policy.act` for every env, with a fresh memory where an episode starts."""

    def one(memory: PyTree, key: jax.Array, shown: TimeStep, first: jax.Array) -> Any:
        fresh = as_arrays(policy.initial_memory())
        memory = jax.tree.map(lambda a, b: jnp.where(first, a, b), fresh, memory)
        return choose(spec, policy, memory, key, shown)

    return jax.vmap(one)(memory, keys, shown, first)


class BatchedActor:
    """Acts for several envs from the host, and keeps the policy's memory.

    A Policy takes one compiled call per step. A plain function is called as it is, on NumPy
    values, so it need not be traceable; nothing is known of its log-probabilities.
    """

    def __init__(self, spec: Spec, policy: Policy | Callable[..., Any], key: jax.Array) -> None:
        as_policy(policy)  # Refuses what is neither.
        if isinstance(policy, Actor):  # As a function, it would miss the masks and the resets.
            policy = policy._policy
        self._spec, self._memory = spec, None
        is_compiled = isinstance(policy, Policy)
        self._policy = jax.device_put(for_env(policy, spec)) if is_compiled else policy
        self._key = key

    def __call__(
        self, shown: TimeStep, first: NDArray[np.bool_], stream: int, step: int, going: Any = None
    ) -> Choice:
        """Chooses actions. Env i draws by `stream + i` and by `step`.

        A plain function is not called for an env that is not `going`, which gets another's action.
        """
        if not isinstance(self._policy, Policy):
            going = np.ones_like(first) if going is None else going
            chosen = [self._policy(take(shown.observation, i)) for i in np.flatnonzero(going)]
            actions = np.array([env_calls.action(self._spec, action, np) for action in chosen])
            return Choice(self._within(actions)[np.cumsum(going) - 1], None)
        if self._memory is None:
            self._memory = first_memory(self._policy, len(first))
        place = np.array([stream, step], np.uint32)
        self._memory, (action, log_prob, recorded) = _act(
            self._spec, self._policy, self._memory, self._key, place, shown, first
        )
        recorded = jax.tree.map(np.asarray, recorded)
        return Choice(self._within(np.asarray(action)), np.asarray(log_prob), recorded)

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
) -> tuple[PyTree, Choice]:
    streams = place[0] + jnp.arange(len(first), dtype=jnp.uint32)
    keys = jax.vmap(lambda s: draws.fold_in(draws.fold_in(key, s), place[1]))(streams)
    return act(spec, policy, memory, keys, shown, first)


class Report(NamedTuple):
    """The episode's return and the entries of `info` that an env gave at a step, or NaN."""

    total: Any
    info: dict[str, Any]


class Collector:
    """Resets host envs, and turns their steps into turns: one real transition from each env.

    In gymnasium's next-step mode an env may spend a step on a reset, while the others go on. Their
    transitions then wait in queues until it has caught up. With `reports`, each row's `extras` is
    a `Report`.

    Attributes:
        shown: What to act on next.
        first: Where that starts an episode.
    """

    def __init__(self, envs: HostEnvs, seed: int, reports: bool = False) -> None:
        self._envs, self._reports = envs, reports
        self._queues: list[collections.deque[Transition]] = [
            collections.deque() for _ in range(envs.num_envs)
        ]
        self.shown, self.first = envs.begin(seed), np.ones(envs.num_envs, bool)

    def step(self, choice: Choice) -> Transition | None:
        """Steps the envs, and returns a turn unless some env has no transition to give yet."""
        before = self.shown
        after, self.shown, self.first, real, returns, info = self._envs.step(choice.action)
        extras = Report(returns, info or {}) if self._reports else _extras(self._envs, info)
        rows = choice.linking(before, after, extras)
        if real is None or (real.all() and not any(self._queues)):
            return rows
        if self._reports:
            rows = rows.replace(extras=extras._replace(total=np.broadcast_to(returns, real.shape)))
        for i in np.flatnonzero(real):
            self._queues[i].append(take(rows, i))
        return stack([queue.popleft() for queue in self._queues]) if all(self._queues) else None


def _extras(envs: HostEnvs, info: Any) -> Any:
    return envs.info and envs.info.as_extras(info)


def rollout(envs: HostEnvs, policy: Any, key: jax.Array, length: int) -> Transition:
    """See `jaxrl.loops.rollout`."""
    env_key, policy_key = draws.split(key)
    collector = Collector(envs, env_seed(env_key))
    actor = BatchedActor(envs.spec, policy, policy_key)
    turns: list[Transition] = []
    step = 0
    while len(turns) < length:
        rows = collector.step(actor(collector.shown, collector.first, 0, step))
        turns += [] if rows is None else [rows]
        step += 1
    return stack(turns)


class Turn(NamedTuple):
    """A step of a wave: each env's row, whether that counts, and what it reported."""

    rows: Transition
    going: NDArray[np.bool_]
    report: Report


def waves(
    envs: HostEnvs, policy: Any, key: jax.Array, episodes: int | None, max_steps: int
) -> Iterator[Iterator[Turn]]:
    """Runs `episodes` episodes, or any number, in waves of one for each env.

    The envs start their episodes together, and those that end early wait until the last has ended.
    So each episode has its own seed, and short ones are not favoured.
    """
    wave, count = _wave(envs, policy, key, episodes, max_steps), envs.playing
    return map(wave, range(0, episodes, count) if episodes else itertools.count(0, count))


def _wave(
    envs: HostEnvs, policy: Any, key: jax.Array, episodes: int | None, max_steps: int
) -> Callable[[int], Iterator[Turn]]:
    """A function that plays the wave which starts with an episode of some number."""
    as_policy(policy)  # Refuses what is none, before the envs are touched.
    env_key, policy_key = draws.split(key)
    single, seed, count = envs.apart(), env_seed(env_key), envs.num_envs
    if isinstance(envs.members[0], games.Layer):  # An even seed gives a policy the first move.
        seed -= seed % 2
    actor = functools.cache(lambda: BatchedActor(single.spec, policy, policy_key))

    def wave(number: int) -> Iterator[Turn]:
        going = np.arange(count) < min(envs.playing, (episodes or np.inf) - number)
        shown, first = single.reset(seed + number, going.sum()), np.ones(count, bool)
        for step in range(max_steps):
            if step == _LONG and max_steps > 5 * _LONG and _may_be_endless(envs):
                envs.alert("endless", _ENDLESS.format(step, max_steps))
            before, choice = shown, actor()(shown, first, number, step, going)
            after, shown, first, _, total, info = single.finish(choice.action, going)
            if step == max_steps - 1:  # An episode that is cut here has had no report.
                total = np.where(np.isnan(total), single.returns_so_far(), total)
            rows = choice.linking(before, after, _extras(single, info))
            yield Turn(rows, going, Report(total, info or {}))
            if np.count_nonzero(ended := going & (after.terminated | after.truncated)):
                envs.has_ended, going = True, going & ~ended
                if not going.any():
                    break

    return wave


def _may_be_endless(envs: HostEnvs) -> bool:
    return not envs.has_ended and "TimeLimit" not in conventions.wrappers_of(envs.members[0])


def play(
    envs: HostEnvs, policy: Any, key: jax.Array, episodes: int, max_steps: int
) -> tuple[Any, ...]:
    """Returns the fields of an `Evaluation`."""
    wave, played, number = _wave(envs, policy, key, episodes, max_steps), [], 0
    if envs.may_play_in_turn:
        # If the same seeds give other episodes, as with recorded days, each copy would play the
        # first few. One env then goes on alone.
        played = [_outcomes(envs, wave(0)) for _ in range(2)]
        envs.may_play_in_turn, (first, again) = False, ((*own[:3], own[4]) for own in played)
        if all(map(np.array_equal, first, again)):
            played, number = played[:1], envs.playing
        else:
            played, number, envs.playing = take(played, slice(1)), 2, 1
    played += [_outcomes(envs, wave(at)) for at in range(number, episodes, envs.playing)]
    totals, *others, _ = jax.tree.map(lambda *parts: np.concatenate(parts), *played)
    spec = envs.apart().spec
    return spec._team_reward(totals), *others, spec._by_agent(totals)


def _outcomes(envs: HostEnvs, wave: Iterator[Turn]) -> Any:
    """Each episode's return, length, termination and last info; and its first observation's sum."""
    lengths, terminated = np.zeros(envs.num_envs, np.int32), np.zeros(envs.num_envs, bool)
    info: dict[str, Any] = {}
    so_far: Any = np.float64(0)
    shown = np.zeros(envs.num_envs)
    for rows, going, (reported, latest) in wave:
        info = {k: np.where(going, x, info.get(k, x)) for k, x in latest.items()}
        total = np.where(np.isnan(reported), so_far + rows.reward, reported)
        so_far = np.where(padded(going, total), total, so_far)
        for leaf in jax.tree.leaves(rows.observation) if not lengths.any() else ():
            shown += leaf.reshape(len(leaf), -1).sum(axis=1, dtype=np.float64)
        lengths += going
        terminated |= going & rows.terminated
    outcomes = so_far.astype(np.float32), lengths, terminated, info, shown
    return take(outcomes, np.flatnonzero(lengths))
