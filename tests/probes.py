"""Tiny envs whose values are known, and an algorithm that only counts what a loop does to it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import jaxrl
from jaxrl import Box, Discrete, Spec, TimeStep


class OneState(jaxrl.Settings):
    """Reward 1 at every step."""

    terminates: bool = False

    spec = Spec(Box(0, 1, (1,)), Discrete(2))

    def reset(self, key):
        return (), TimeStep(jnp.ones(1))

    def step(self, key, state, action):
        return (), TimeStep(jnp.ones(1), 1.0, self.terminates)


class Paying(jaxrl.Settings):
    """Pays `pay` at every step, and at an episode's first also what `first` was at its reset."""

    pay: float = 1.0
    first: float = 0.0
    times: int = jaxrl.static(default=1)

    spec = OneState.spec

    def reset(self, key):
        return jnp.float32(self.first), TimeStep(jnp.ones(1))

    def step(self, key, owed, action):
        return jnp.float32(0), TimeStep(jnp.ones(1), self.times * self.pay + owed)


class Delayed(jaxrl.Settings):
    """Three steps, and reward 1 on the last: the states are worth γ², γ and 1."""

    spec = Spec(Discrete(4), Discrete(2))

    def reset(self, key):
        return 0, TimeStep(0)

    def step(self, key, state, action):
        return state + 1, TimeStep(state + 1, state == 2, state == 2)


class Match(jaxrl.Settings):
    """One step, with reward 1 for the action that equals the observation and −1 for any other."""

    first: int = jaxrl.static(default=0)

    @property
    def spec(self):
        return Spec(Discrete(3, self.first), Discrete(3, self.first))

    def reset(self, key):
        shown = jax.random.randint(key, (), self.first, self.first + 3)
        return shown, TimeStep(shown)

    def step(self, key, state, action):
        return state, TimeStep(state, jnp.where(action == state, 1.0, -1.0), True)


class Counter(jaxrl.Settings):
    """Shows (episode, step), where an episode's number is random, and earns the step's number."""

    action_space: Box | Discrete = jaxrl.static(default=Discrete(2))

    @property
    def spec(self):
        return Spec(Box(0, np.inf, (2,), np.int32), self.action_space)

    def reset(self, key):
        state = jnp.array([jax.random.randint(key, (), 0, 2**24), 0])
        return state, TimeStep(state)

    def step(self, key, state, action):
        state = state.at[1].add(1)
        return state, TimeStep(state, state[1])


class ShortOrLong(jaxrl.Settings):
    """Lasts 1 or 100 steps, at even odds, with reward 1 for each."""

    spec = OneState.spec

    def reset(self, key):
        return jnp.where(jax.random.bernoulli(key), 1, 100), TimeStep(jnp.ones(1))

    def step(self, key, left, action):
        return left - 1, TimeStep(jnp.ones(1), 1.0, left == 1)


class Team(jaxrl.Settings):
    """Two agents with dict observations, images and masks. An illegal action costs 1000."""

    spec = Spec(
        {"image": Box(0, 255, (2, 3, 1), np.uint8), "position": Box(-1, 1, (5,))},
        Discrete(3),
        num_agents=2,
        masked=True,
    )

    def reset(self, key):
        image_key, position_key, mask_key = jax.random.split(key, 3)
        mask = jnp.arange(3)[None] != jax.random.randint(mask_key, (2, 1), 0, 3)
        observation = {
            "position": jax.random.uniform(position_key, (2, 5)),
            "image": jax.random.bits(image_key, (2, 2, 3, 1), jnp.uint8),
        }
        return mask, TimeStep(observation, mask=mask)

    def step(self, key, mask, action):
        legal = mask[jnp.arange(2), action].all()
        mask, shown = self.reset(key)
        return mask, shown.replace(reward=jnp.where(legal, 1.0, -1000.0), extras={"legal": legal})


class Leaving(jaxrl.Settings):
    """Three agents with rewards of their own, and a global state. The last leaves after step 2."""

    spec = Spec(
        Box(0, 1, (5,)),
        Box(-1, 1, (2,)),
        num_agents=3,
        agent_rewards=True,
        global_state=Discrete(9),
    )

    def reset(self, key):
        return 0, TimeStep(jax.random.uniform(key, (3, 5)), global_state=0)

    def step(self, key, steps, action):
        active = jnp.array([True, True, steps < 1])
        shown = TimeStep(jax.random.uniform(key, (3, 5)), action[:, 0], active=active)
        return steps + 1, shown.replace(global_state=steps + 1)


class StepCounting(jaxrl.Policy):
    """Its action, of shape (1,), is the number of steps that it remembers, plus the last reward."""

    def initial_memory(self):
        return 0

    def act(self, memory, key, timestep):
        return memory + 1, jnp.reshape(memory + timestep.reward / 100, (1,)), 0.0


class Spy:
    """An algorithm that is not a module, and is made of Flax's structs in place of `Settings`."""

    class Config(struct.PyTreeNode):
        scale: float = 1.0
        buffer_size: int = struct.field(pytree_node=False, default=100)
        batch_size: int = struct.field(pytree_node=False, default=1)

    class State(struct.PyTreeNode):
        config: "Spy.Config"
        updates: jax.Array
        observed: jax.Array
        action: jax.Array

    class Constant(jaxrl.Policy):
        action: jax.Array

        def act(self, memory, key, timestep):
            return memory, self.action, 0.0

    def init(self, key, spec, config):
        action = jnp.full(spec.action.shape, 99, spec.action.dtype)
        return self.State(config, jnp.int32(0), jnp.int32(0), action)

    def update(self, state, batch):
        number = state.updates + 1
        metrics = {
            "loss": state.config.scale * number,
            "odd": jnp.where(number % 2 == 1, number, jnp.nan),
            "priority": batch.reward,
        }
        return state.replace(updates=number), metrics

    def observe(self, state, transitions):
        return state.replace(observed=state.observed + len(transitions.reward))

    def policy(self, state, *, explore=False):
        return self.Constant(state.action if explore else 0 * state.action)

    def buffer(self, config, spec):
        return jaxrl.data.ReplayBuffer(config.buffer_size, config.batch_size)


spy = Spy()


class Grid(jaxrl.Settings):
    """MiniGrid's space."""

    action: jaxrl.Discrete | jaxrl.Box = jaxrl.static(default=jaxrl.Discrete(3))

    @property
    def spec(self):
        return jaxrl.Spec(jaxrl.Box(0, 255, (7, 7, 3), np.uint8), self.action)

    def reset(self, key):
        return (), jaxrl.TimeStep(np.ones((7, 7, 3), np.uint8))

    def step(self, key, state, action):
        return self.reset(key)
