"""The policies that algorithms return."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts.networks import Model
from jaxrl.networks import noisy
from jaxrl.networks.interface import Recurrent
from jaxrl.spaces import combinations
from jaxrl.spaces.distributions import Categorical, Certain, SquashedNormal, allowed, best, pick
from jaxrl.types import Box, Discrete, Distribution, Policy, PyTree, Spec, TimeStep


def softened(values: jax.Array, mask: jax.Array | None, temperature: Any) -> jax.Array:
    """softmax(values / temperature) over the legal actions; at temperature 0, all on the best."""
    greedy = jax.nn.one_hot(best(values, mask), values.shape[-1], dtype=jnp.float32)
    gaps = values - jnp.sum(greedy * values, axis=-1, keepdims=True)
    logits = gaps / jnp.where(temperature > 0, temperature, 1)
    soft = jax.nn.softmax(logits, where=None if mask is None else allowed(mask))
    return jnp.where(temperature > 0, soft, greedy)


def epsilon_greedy(spec: Spec, values: jax.Array, epsilon: Any, mask: Any = None) -> Categorical:
    """Returns the distribution that takes the best legal action, or with chance ε any legal one.

    Args:
        spec: The spaces, with Discrete actions.
        values: A value for each action, along the last axis.
        epsilon: ε.
        mask: Which actions are legal, as in `timestep.mask`.
    """
    if not isinstance(space := spec.action, Discrete):
        raise ValueError(f"epsilon_greedy needs Discrete actions, but spec.action is {space}")
    if jnp.shape(values)[-1:] != (space.n,):
        raise ValueError(f"values has shape {jnp.shape(values)}, but there are {space.n} actions")
    greedy, random = _greedy_and_random(values, mask)
    return Categorical((1 - epsilon) * greedy + epsilon * random, space.start)


def _greedy_and_random(values: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array]:
    """Each action's probability when greedy, and when random."""
    random = Categorical.uniform(values.shape, mask).probs
    return jax.nn.one_hot(best(values, mask), values.shape[-1], dtype=jnp.float32), random


def exploring(
    values: Callable[[PyTree], jax.Array], epsilon: Any, spec: Spec, config: Any
) -> Policy:
    """The kind of ε-greedy policy that a config's `epsilon_hold` and `epsilon_coin` ask for."""
    if config.epsilon_hold > 1:
        return HoldingEpsilonGreedy(values, epsilon, spec, config.epsilon_hold)
    one_coin = config.epsilon_coin == "team" and spec.num_agents is not None
    return (TeamEpsilonGreedy if one_coin else EpsilonGreedy)(values, epsilon, spec)


class EpsilonGreedy(Policy):
    """Takes the best legal action, or with chance `epsilon` any legal action.

    Attributes:
        values: A pytree that maps an observation to a value per action.
        epsilon: The chance of a random action.
        spec: The spaces that it acts in.
    """

    values: Callable[[PyTree], jax.Array]
    epsilon: jax.Array
    spec: Spec = struct.field(pytree_node=False)

    @property
    def start(self) -> int:
        """The action that the first value stands for."""
        return int(self.spec.action.start)  # type: ignore[union-attr]

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        values = self.values(timestep.observation)
        return epsilon_greedy(self.spec, values, self.epsilon, timestep.mask)

    def _values(self, observation: PyTree) -> jax.Array | None:
        model = getattr(self.values, "model", self.values)
        return (
            model.preprocessor.values(self.values(observation))
            if isinstance(model, Model)
            else None
        )


class TeamEpsilonGreedy(EpsilonGreedy):
    """ε-greedy with one coin for all agents: either all act at random, or none does."""

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        parts = _greedy_and_random(self.values(timestep.observation), timestep.mask)
        greedy, random = (Categorical(probs, self.start) for probs in parts)
        return _EitherForAll(greedy, random, self.epsilon)


class _EitherForAll(struct.PyTreeNode):
    greedy: Categorical
    random: Categorical
    epsilon: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        coin_key, action_key = draws.split(key)
        explores = draws.uniform(coin_key, ()) < self.epsilon
        probs = jnp.where(explores, self.random.probs, self.greedy.probs)
        return self.random.replace(probs=probs).sample(action_key)

    def log_prob(self, action: jax.Array) -> jax.Array:
        """Each agent's, given the actions of those before it, so that the sum is the team's."""
        so_far = jnp.logaddexp(
            jnp.log1p(-self.epsilon) + jnp.cumsum(self.greedy.log_prob(action)),
            jnp.log(self.epsilon) + jnp.cumsum(self.random.log_prob(action)),
        )
        return jnp.where(so_far > -jnp.inf, jnp.diff(so_far, prepend=0), so_far)


class HoldingEpsilonGreedy(EpsilonGreedy):
    """ε-greedy, but an action other than the best is kept up for `hold` steps, while it is legal.

    Single random actions cancel out in a task that needs momentum, and runs of one action do not.
    The memory is each agent's last action, as an index, and how many more times it is due.
    """

    hold: int = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return tuple(jnp.zeros(self.spec.agent_shape, jnp.int32) for _ in range(2))

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return self._given(memory, timestep, self.values(timestep.observation))

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        values = self.values(timestep.observation)
        distribution = self._given(memory, timestep, values)
        action = distribution.sample(key)
        index = action - self.start
        strays = index != best(values, timestep.mask)
        left = jnp.where(_holding(memory, timestep), memory[1] - 1, strays * (self.hold - 1))
        return (index, left.astype(jnp.int32)), action, distribution.log_prob(action)

    def _given(self, memory: PyTree, timestep: TimeStep, values: jax.Array) -> Categorical:
        free = epsilon_greedy(self.spec, values, self.epsilon, timestep.mask).probs
        held = jax.nn.one_hot(memory[0], free.shape[-1], dtype=free.dtype)
        return Categorical(jnp.where(_holding(memory, timestep)[..., None], held, free), self.start)


class NoisyGreedy(Policy):
    """Takes the best legal action under a fresh draw of noisy weights. Its odds are unknown.

    Attributes:
        values: Action values, whose `model` has the mean weights.
        scales: The spreads of those.
        spec: The spaces that it acts in.
    """

    values: Any
    scales: PyTree
    spec: Spec = struct.field(pytree_node=False)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        model, noise = self.values.model, draws.normal(key, (noisy.noise_size(self.scales),))
        model = model.replace(params=noisy.perturbed(model.params, self.scales, noise))
        index = best(self.values.replace(model=model)(timestep.observation), timestep.mask)
        action = index.astype(jnp.int32) + cast(Discrete, self.spec.action).start
        return memory, action, jnp.full(index.shape, jnp.nan, jnp.float32)


class Softmax(Policy):
    """Samples the legal actions by their logits.

    Attributes:
        logits: A pytree that maps an observation to one for each action.
        spec: The spaces that it acts in.
    """

    logits: Callable[[PyTree], jax.Array]
    spec: Spec = struct.field(pytree_node=False)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        probs = softened(self.logits(timestep.observation), timestep.mask, 1.0)
        return Categorical(probs, cast(Discrete, self.spec.action).start)


def correlated(policy: Policy, config: Any) -> Policy:
    """An exploring policy, with the `noise_correlation` that a config asks for."""
    return (
        policy if config.noise_correlation is None else Correlated(policy, config.noise_correlation)
    )


class Correlated(Policy):
    """A policy whose normal noise drifts: εₜ = ρ · εₜ₋₁ + √(1 − ρ²) · ξₜ, for fresh draws ξ.

    Each εₜ is still standard normal. Independent noise cancels out in a task that needs momentum,
    and this does not. The memory is the last ε, and whether there has been one.

    Attributes:
        policy: One whose distribution is a SquashedNormal or a ClippedNormal.
        correlation: ρ.
    """

    policy: Any
    correlation: jax.Array

    @property
    def spec(self) -> Spec:
        """The spaces that it acts in."""
        return cast(Spec, self.policy.spec)

    def initial_memory(self) -> PyTree:
        shape = (*self.spec.agent_shape, *self.spec.action.shape)
        return jnp.zeros(shape, jnp.float32), jnp.bool_(False)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Any:
        """That of the action, given the last ε."""
        normal, (kept, fresh) = self.policy.distribution((), timestep), self._parts(memory)
        mean = normal.mean + jnp.exp(normal.log_std) * kept
        return normal.replace(mean=mean, log_std=normal.log_std + jnp.log(fresh))

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        kept, fresh = self._parts(memory)
        noise = draws.normal(key, kept.shape)
        action, log_prob = self.distribution(memory, timestep)._given(noise)
        return (kept + fresh * noise, jnp.bool_(True)), action, log_prob

    def _parts(self, memory: PyTree) -> tuple[jax.Array, jax.Array]:
        """What is kept of the last ε, and the weight of the fresh draw."""
        last, has_begun = memory
        correlation = self.correlation * has_begun
        return correlation * last, jnp.sqrt(1 - correlation**2)


class SquashedPolicy(Policy):
    """Samples a squashed normal distribution, or takes its squashed mean.

    Attributes:
        actor: A pytree that maps an observation to means and then log standard deviations.
        spec: The spaces that it acts in.
        explore: Whether to sample.
    """

    actor: Callable[[PyTree], jax.Array]
    spec: Spec = struct.field(pytree_node=False)
    explore: bool = struct.field(pytree_node=False)

    @property
    def space(self) -> Box:
        """The actions' space."""
        return cast(Box, self.spec.action)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        normal = self._normal(timestep)
        return normal if self.explore else Certain(normal.mode(), self.space)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        normal = self._normal(timestep)
        if self.explore:
            # A saturated action no longer tells which noise gave it, so `log_prob` cannot serve.
            return memory, *normal.draw(key)
        agents = normal.mean.shape[: normal.mean.ndim - len(self.space.shape)]
        return memory, normal.mode(), jnp.zeros(agents, jnp.float32)

    def _normal(self, timestep: TimeStep) -> SquashedNormal:
        return SquashedNormal.from_outputs(self.actor(timestep.observation), self.space)


def with_any_memory(model: Model, spec: Spec, head: Callable[[Any], Policy]) -> Policy:
    """The policy that `head` makes of a function from observations to the model's outputs."""
    if not isinstance(model.network, Recurrent):
        return head(model)
    return Remembering(model, head(jax.tree_util.Partial(jnp.asarray)), spec)


class Remembering(Policy):
    """Shows `head` a recurrent model's outputs in place of the observation.

    Its memory is the pair of the model's, and any that `head` has.
    """

    model: Model
    head: Policy
    spec: Spec = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return self.model.network.initial_memory(), self.head.initial_memory()

    def _recorded(self, memory: PyTree) -> PyTree:
        return memory[0]

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return self.head.distribution(memory[1], self._step(memory[0], timestep)[1])

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        held, shown = self._step(memory[0], timestep)
        of_head, action, log_prob = self.head.act(memory[1], key, shown)
        return (held, of_head), action, log_prob

    def _step(self, held: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        model, observation = self.model, timestep.observation
        inputs, space = model.preprocessor(observation), jax.tree.leaves(self.spec.observation)[0]
        shape = jnp.shape(jax.tree.leaves(observation)[0])
        if (leading := shape[: len(shape) - len(space.shape)]) != self.spec.agent_shape:
            raise ValueError(
                f"a policy with memory acts for one env, but observation has leading axes {leading}"
            )
        held, outputs = model.network.apply(model.params, held, inputs)
        return held, timestep.replace(observation=outputs)


def as_one_choice(spec: Spec, among: Callable[[Spec], Policy]) -> Policy:
    """The policy that `among` makes for a spec with an action for each combination of parts."""
    if isinstance(spec.action, Discrete):
        return among(spec)
    choices = dataclasses.replace(spec, action=Discrete(combinations.count(spec.action)))
    return _OfCombinations(among(choices), spec)


class _OfCombinations(Policy):
    flat: Policy
    spec: Spec = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return self.flat.initial_memory()

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return _Combined(self.flat.distribution(memory, self._shown(timestep)), self.spec.action)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        memory, index, log_prob = self.flat.act(memory, key, self._shown(timestep))
        return memory, jnp.asarray(combinations.actions(self.spec.action))[index], log_prob

    def _shown(self, timestep: TimeStep) -> TimeStep:
        return timestep.replace(mask=combinations.mask(self.spec.action, timestep.mask))


class _Combined(struct.PyTreeNode):
    flat: Distribution
    space: Any = struct.field(pytree_node=False)

    def sample(self, key: jax.Array) -> jax.Array:
        return jnp.asarray(combinations.actions(self.space))[self.flat.sample(key)]

    def log_prob(self, action: jax.Array) -> jax.Array:
        return self.flat.log_prob(combinations.index(self.space, action))


def _holding(memory: PyTree, timestep: TimeStep) -> jax.Array:
    index, left = memory
    return (left > 0) & (True if timestep.mask is None else pick(timestep.mask, index) > 0)
