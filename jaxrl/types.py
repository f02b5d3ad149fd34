"""The data and the protocols that envs, algorithms and loops exchange."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.spaces import Box, Discrete, Features, Hybrid, MultiDiscrete, Spec

__all__ = [
    "Algorithm",
    "Box",
    "Buffer",
    "Chunk",
    "Discrete",
    "Distribution",
    "Env",
    "Features",
    "Hybrid",
    "Metrics",
    "MultiDiscrete",
    "OfflineAlgorithm",
    "OnlineAlgorithm",
    "Policy",
    "PyTree",
    "Sampler",
    "Spec",
    "TimeStep",
    "Transition",
]

PyTree: TypeAlias = Any
Metrics: TypeAlias = dict[str, jax.Array]


class TimeStep(struct.PyTreeNode):
    """What one env shows after a reset or a step.

    Attributes:
        observation: A pytree that follows `spec.observation`.
        reward: The reward for the step that led here; 0 after a reset. With `spec.agent_rewards`,
            one for each agent. In a game, it is that of the player who moved.
        terminated: The episode reached a real end, after which nothing more can be earned.
        truncated: The episode was cut short, as by a time limit.
        mask: Which actions are legal next, if `spec.masked`.
        extras: Any further arrays, which are passed on to `Transition.extras`.
        active: With `spec.agent_rewards`, which agents act next; by default all. An agent that
            has left can earn nothing more, as if it had terminated.
        agent_truncated: Which agents left at this step only because their own time ran out, so
            that their targets still bootstrap; by default none.
        global_state: A pytree that follows `spec.global_state`, if there is one.
        player: With `spec.two_player`, who moves next: 0 or 1. The observation and the mask are
            from that side.
        simulator: An env leaves it out. A loop in a functional env gives the policy a
            `jaxrl.envs.Simulator` here, to look ahead with.
    """

    observation: PyTree
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    mask: Any = None
    extras: PyTree = None
    _: dataclasses.KW_ONLY
    active: Any = None
    agent_truncated: Any = None
    global_state: PyTree = None
    player: Any = None
    simulator: Any = None


class Chunk(struct.PyTreeNode):
    """The actions from a row's step on, with leading axes (batch, step).

    Attributes:
        actions: They are in the env's units.
        inside: False where the episode has ended, and the actions mean nothing.
    """

    actions: Any
    inside: Any


class Transition(struct.PyTreeNode, kw_only=True):
    """One step of experience, or a batch of them along leading axes.

    Attributes:
        observation: What the policy saw.
        action: What it did, in the env's units, and packed if it is Hybrid. Absent from
            observation-only data.
        reward: What it earned. Absent from unlabelled data.
        next_observation: The true successor, also at an episode's end: never a reset's.
        terminated: The episode really ended, so a target must not bootstrap.
        truncated: The episode was cut short, so a target still bootstraps.
        mask: The actions that were legal at `observation`.
        next_mask: The actions that are legal at `next_observation`.
        log_prob: The acting policy's log-probability of `action`.
        discount: Replaces the config's discount for this row, as for an n-step window.
        weight: Multiplies this row's loss.
        extras: Any further arrays.
        memory: What a recurrent policy remembered before it saw `observation`.
        active: With `spec.agent_rewards`, the agents that acted. The others carry no loss.
        next_active: Those that act next.
        agent_truncated: Those that left at this step because their own time ran out.
        global_state: The env's global state at `observation`.
        next_global_state: That at `next_observation`.
        player: In a game that plays itself, who moved. `reward` is that player's.
        next_player: Who moves next. If that is the other, the next value counts negatively.
        plan: What the policy's `act_with_plan` worked out, such as a search's weights.
        chunk: This step's action and those after it, if a buffer or a sampler gives them.
    """

    observation: PyTree
    action: Any = None
    reward: Any = None
    next_observation: PyTree
    terminated: Any
    truncated: Any = None
    mask: Any = None
    next_mask: Any = None
    log_prob: Any = None
    discount: Any = None
    weight: Any = None
    extras: PyTree = None
    memory: PyTree = None
    active: Any = None
    next_active: Any = None
    agent_truncated: Any = None
    global_state: PyTree = None
    next_global_state: PyTree = None
    player: Any = None
    next_player: Any = None
    plan: PyTree = None
    chunk: Chunk | None = None


def for_player(player: Any, value: Any, owner: Any) -> Any:
    """What `owner`'s reward or value is worth to `player`. Outside a game, `owner` is None."""
    return value if owner is None else jnp.where(player == owner, value, -value)


def link(
    before: TimeStep,
    action: Any,
    log_prob: Any,
    after: TimeStep,
    extras: PyTree = None,
    memory: PyTree = None,
    plan: PyTree = None,
) -> Transition:
    """The transition that an action made, from what the env showed before and after it."""
    return Transition(
        observation=before.observation,
        action=action,
        reward=after.reward,
        next_observation=after.observation,
        terminated=after.terminated,
        truncated=after.truncated,
        mask=before.mask,
        next_mask=after.mask,
        log_prob=log_prob,
        extras=after.extras if extras is None else extras,
        memory=memory,
        active=before.active,
        next_active=after.active,
        agent_truncated=after.agent_truncated,
        global_state=before.global_state,
        next_global_state=after.global_state,
        player=before.player,
        next_player=after.player,
        plan=plan,
    )


class Distribution(Protocol):
    """A distribution over actions, in the env's units."""

    def sample(self, key: jax.Array) -> jax.Array: ...

    def log_prob(self, action: jax.Array) -> jax.Array: ...


class Policy(struct.PyTreeNode):
    """A pytree that acts for one env; loops vmap it.

    A subclass declares its arrays as fields and defines `distribution`, or `act` if it has memory
    or cannot give a distribution. If it has a `spec`, as the built-in ones do, off-policy
    evaluation matches a table's features and actions to that by name.

    One that makes its action out of standard normal noise, as a flow does, exports to ONNX if it
    defines `noise_shape()` and `act_on_noise(memory, noise, timestep) -> (memory, action)`.
    """

    @property
    def _needs_rewards(self) -> bool:
        """Whether it would act wrongly if a caller forgot to pass them."""
        return False

    def initial_memory(self) -> PyTree:
        """The memory with which each episode starts."""
        return ()

    def _recorded(self, memory: PyTree) -> PyTree:
        """The part of its memory that an update needs, which loops put in `Transition.memory`."""
        return None

    def _memory_after(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep, action: jax.Array
    ) -> PyTree:
        """The next memory, if `action` is taken. One that holds actions overrides this."""
        return self.act(memory, key, timestep)[0]

    def _values(self, observation: PyTree) -> jax.Array | None:
        """What it takes each discrete action to be worth, in the reward's unit, if anything."""
        return None

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        """The distribution from which `act` draws."""
        raise NotImplementedError(f"{type(self).__name__} gives no action distribution")

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        """Returns the new memory, an action in the env's units, and its log-probability."""
        distribution = self.distribution(memory, timestep)
        action = distribution.sample(key)
        return memory, action, distribution.log_prob(action)

    def act_with_plan(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array, PyTree]:
        """`act`, and then any arrays for an update to learn from, as `Transition.plan`."""
        return *self.act(memory, key, timestep), None

    @staticmethod
    def from_function(function: Callable[..., Any], *, stochastic: bool = False) -> "Policy":
        """Wraps `function(observation)`, or `function(key, observation)` if `stochastic`.

        The function must be traceable by JAX. The log-probability is 0 for a deterministic
        function, and NaN (unknown) for a stochastic one.
        """
        if not callable(function):
            raise TypeError(f"function must be callable, got {function!r}")
        return _FunctionPolicy(function, stochastic)


class _FunctionPolicy(Policy):
    function: Callable[..., Any] = struct.field(pytree_node=False)
    stochastic: bool = struct.field(pytree_node=False)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        if self.stochastic:
            action, log_prob = self.function(key, timestep.observation), jnp.nan
        else:
            action, log_prob = self.function(timestep.observation), 0.0
        return memory, jnp.asarray(action), jnp.float32(log_prob)


class Env(Protocol):
    """A functional env: a pytree whose numbers are leaves. It never resets itself.

    It may also define `render(state)`, which runs on the host and returns an RGB image;
    `render_fps`; and `hides_state = True`, if a policy that looked ahead in it would cheat.
    """

    @property
    def spec(self) -> Spec: ...

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]: ...

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]: ...


class Buffer(Protocol):
    """Pure functions over stored experience. `rows` is a pytree with one leading axis.

    A buffer that links an env's consecutive rows also defines `interrupt(state) -> state`. It is
    called when the envs have been reset in mid-episode, as host envs are when a run resumes.

    Define `when_ready(state, count) -> (first, period)` too, so that a loop can scan whole rounds
    and need not ask `ready` at every step. `first` is the number of further adds of `count` rows,
    at least 1, after which `ready` is next true. From then on it is true after every `period`
    adds, which is a Python int.

    For teams, `credit(state, reward, age) -> (state, is_held)` adds what an agent earns after it
    has left to its row of `age` adds ago. All three have axes (env, agent); an age of 0 is no row.
    """

    def init(self, rows: PyTree) -> PyTree:
        """Allocates empty storage for rows like these: one step of every env, in a loop."""

    def add(self, state: PyTree, rows: PyTree) -> PyTree:
        """Stores rows."""

    def ready(self, state: PyTree) -> jax.Array:
        """Whether a batch can be drawn. A loop makes no update while this is false."""

    def draw(self, state: PyTree, key: jax.Array) -> PyTree:
        """Chooses the indices of a batch."""

    def gather(self, state: PyTree, indices: PyTree) -> PyTree:
        """Returns the batch at those indices."""

    def prioritize(self, state: PyTree, indices: PyTree, priority: jax.Array) -> PyTree:
        """Takes the `priority` that an update reported for that batch. NaN is not a report."""


class Sampler(Protocol):
    """A pytree that holds offline data in its leaves, and gives batches of it.

    To stream from the host, `draw` must read none of the data, and `gather` must work on NumPy.
    """

    def draw(self, key: jax.Array, step: Any) -> PyTree:
        """Chooses the indices of batch number `step`. The key is the same for all steps."""

    def gather(self, indices: PyTree) -> PyTree:
        """Returns the batch at those indices."""


class Algorithm(Protocol):
    """The names that every algorithm has, as a module or as any other object.

    `Config` is a frozen pytree of settings. The state is a pytree that holds all that the next
    update needs, with its config as `state.config`.

    It may also define `diagnose(config, metrics) -> list[str]`, which reads the means of some
    updates' metrics on the host and says what is going wrong. `train` warns once of each finding.
    `review` is the same, for what is wrong only if it is still so as a run ends.
    """

    @property
    def Config(self) -> type: ...

    def init(self, key: jax.Array, spec: Spec, config: Any) -> Any: ...

    def update(self, state: Any, batch: Any) -> tuple[Any, Metrics]: ...

    def policy(self, state: Any, *, explore: bool = False) -> Policy: ...


class OnlineAlgorithm(Algorithm, Protocol):
    """An algorithm that can learn from an env.

    It may also define `observe(state, transitions) -> state`, to be told of every env step; and
    `info_keys(config)`, the numbers in the env's `info` that it needs in each batch's `extras`.

    It can learn a two-player game by playing itself if its `update` reads `batch.next_player`.
    """

    def buffer(self, config: Any, spec: Spec) -> Buffer: ...


class OfflineAlgorithm(Algorithm, Protocol):
    """An algorithm that can learn from data: `jaxrl.data.Episodes`, or a dict of them.

    One that takes a dict may define `DATASETS`, from each key to "actions", or to "observations" if
    it reads no more than those. The actions of such a part need not fit the env.

    It may also define `prepare(state, data) -> state`, to take the data's statistics at the start;
    and `forecast(state, transitions)`, for `train` to estimate its value on held-out episodes. That
    returns, for each outcome by name, the arguments of `jaxrl.ope.Log` that depend on the state:
    `reward`, `discount`, `target`, `model_reward` and `model_value`.

    With `shortlist(config, data, steps) -> jaxrl.algorithms.parts.Shortlist`, `train` chooses some
    settings from the data. `steps` is the caller's budget of updates, or None.
    """

    def sampler(self, config: Any, data: Any) -> Sampler: ...
