"""How loops call a policy, and the policies that they supply themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import traces
from jaxrl.envs import env_calls
from jaxrl.envs.host.env_sources import spec_of
from jaxrl.settings import as_arrays
from jaxrl.spaces import labels_of
from jaxrl.types import Discrete, Distribution, Policy, PyTree, Spec, TimeStep, Transition, link


def as_policy(policy: Policy | Callable[[PyTree], Any]) -> Policy:
    """Accepts a Policy, or a function from an observation to an action."""
    if isinstance(policy, Policy):
        return policy
    if not callable(policy):
        raise TypeError(
            "policy must be a jaxrl.Policy, such as run.policy(), or a function from an "
            f"observation to an action; got {type(policy).__name__}"
        )
    return Policy.from_function(policy)


def for_env(policy: Policy | Callable[[PyTree], Any], spec: Spec) -> Policy:
    """Like `as_policy`. One whose labels are some of the env's numbers gives those numbers."""
    policy, space = as_policy(policy), spec.action
    notice_edits(policy, spec)
    if isinstance(learned_in := getattr(policy, "spec", None), Spec):
        check_agents(learned_in, spec)
    own = getattr(learned_in, "action", None)
    if not (isinstance(own, Discrete) and own.names and isinstance(space, Discrete)):
        return policy
    places = {label: i for i, label in enumerate(labels_of(space))}
    if places.keys() >= set(own.names) and tuple(places) != own.names:
        return _Renumbered(
            policy, tuple(map(places.__getitem__, own.names)), own.start, space.start
        )
    if own.n != space.n:
        raise ValueError(f"policy's actions are {own}, but the env's are {space}")
    if learned_in and learned_in._is_unordered and not space.names:
        raise ValueError(
            f"policy's actions are {own}, in the alphabet's order, and the env's have no names; "
            "load its data in the env's order, as with actions=[...], and train it again"
        )
    return policy


class Choice(NamedTuple):
    """An action, its log-probability, and by name any `memory` and `plan` for its Transition."""

    action: Any
    log_prob: Any
    recorded: PyTree = None

    def linking(self, before: TimeStep, after: TimeStep, extras: PyTree = None) -> Transition:
        return link(before, self.action, self.log_prob, after, extras, **self.recorded or {})


def choose(
    spec: Spec, policy: Policy, memory: PyTree, key: jax.Array, shown: TimeStep
) -> tuple[PyTree, Choice]:
    """Has a policy act in one env. Returns its next memory too."""
    if spec.two_player and jax.tree.leaves(memory):
        raise ValueError(
            "a policy with a memory cannot play itself, as each side would remember what the other "
            "saw; give an opponent, or leave out settings such as memory and epsilon_hold"
        )
    after, action, log_prob, plan = policy.act_with_plan(memory, key, shown)
    recorded = {"memory": policy._recorded(memory), "plan": plan}
    recorded = {name: own for name, own in recorded.items() if own is not None}
    action, log_prob = env_calls.action(spec, action), jnp.asarray(log_prob, jnp.float32)
    return as_arrays(after), Choice(action, log_prob, recorded or None)


def notice_edits(policy: Policy, shown: Spec | TimeStep) -> None:
    """Drops the compiled programs if a user's policy, or what that reads, has changed."""
    traces.notice(jax.tree_util.Partial(first_act, policy, shown))


def first_act(policy: Policy, shown: Spec | TimeStep) -> Any:
    """What a policy does at an episode's start, given a TimeStep or the spec of a blank one."""
    shown = _blank_timestep(shown) if isinstance(shown, Spec) else shown
    return policy.act(policy.initial_memory(), jax.random.key(0), shown)


def _blank_timestep(spec: Spec) -> TimeStep:
    agents = spec.agent_shape
    seen = jax.tree.map(lambda x: jnp.zeros((*agents, *x.shape), x.dtype), spec.observation)
    mask = jnp.ones((*agents, spec.action._mask_size), bool) if spec.masked else None
    player = jnp.int32(0) if spec.two_player else None
    return TimeStep(seen, jnp.zeros(spec.reward_shape), mask=mask, player=player)


def check_agents(learned_in: Spec, spec: Spec) -> None:
    """Refuses an env that has a policy's agents in another order, since networks go by position."""
    was, now = learned_in.agent_names or (), spec.agent_names or ()
    if was != now and set(was) == set(now):
        raise ValueError(f"policy has its agents in the order {was}, but env has them as {now}")


class _Renumbered(Policy):
    """Takes the env's action at `places[i]` where `policy` takes its i-th."""

    policy: Policy
    places: tuple[int, ...] = struct.field(pytree_node=False)
    own_start: int = struct.field(pytree_node=False)
    start: int = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return self.policy.initial_memory()

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        places = jnp.array(self.places)
        if timestep.mask is not None:
            timestep = timestep.replace(mask=timestep.mask[..., places])
        memory, action, log_prob = self.policy.act(memory, key, timestep)
        return memory, places[action - self.own_start] + self.start, log_prob


def random_policy(env: Any) -> Policy:
    """Returns the policy that draws uniformly from the legal actions, or from between the bounds.

    Args:
        env: An env in any form that `train` takes, or a Spec.
    """
    return RandomPolicy(spec_of(env))


class RandomPolicy(Policy):
    """Draws uniformly from the legal actions, or from between the bounds in the env's units."""

    spec: Spec = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        self.spec.action._check_bounded("random actions")

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        found: Distribution = self.spec.action._uniform(self.spec.agent_shape, timestep.mask)
        return found


class WarmingUp(Policy):
    """Acts at random while `warming` is true, and as `policy` after that."""

    policy: Policy
    random: RandomPolicy
    warming: jax.Array

    def initial_memory(self) -> PyTree:
        return self.policy.initial_memory()

    def _recorded(self, memory: PyTree) -> PyTree:
        return self.policy._recorded(memory)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        return self.act_with_plan(memory, key, timestep)[:3]

    def act_with_plan(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array, PyTree]:
        # Only one of the two draws is used, so they can share the key.
        _, random_action, random_log_prob = self.random.act((), jax.random.clone(key), timestep)
        memory, action, log_prob, plan = self.policy.act_with_plan(memory, key, timestep)
        return (
            memory,
            jnp.where(self.warming, random_action, action),
            jnp.where(self.warming, random_log_prob, log_prob),
            plan,
        )
