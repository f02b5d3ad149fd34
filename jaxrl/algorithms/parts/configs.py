"""The settings that several algorithms have: in their base configs, or declared here one by one.

An algorithm gives such a setting its own default, as in `learning_rate(1e-3)`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import optax
from flax import linen as nn

from jaxrl._helpers.checks import check_choice, check_size, nearest
from jaxrl.networks.recurrent import CELLS
from jaxrl.settings import Settings, setting


def _shared(doc: str, **options: Any) -> Callable[..., Any]:
    return functools.partial(setting, doc=doc, **options)


def _check_optimizer(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function of the learning rate, like optax.adam")


def _check_network(name: str, value: Any) -> None:
    if not isinstance(value, nn.Module):
        kind = value if isinstance(value, type) else type(value)
        if any(base.__module__.startswith("flax.nnx.") for base in kind.__mro__):
            raise TypeError(
                f"{name} is an NNX module; give its class and its arguments, without rngs, to the "
                f"bridge: flax.nnx.bridge.to_linen({kind.__name__}, ...)"
            )
        raise TypeError(f"{name} must be a flax.linen.Module instance, got {value!r}")
    if hasattr(value, "initialize_carry"):
        raise TypeError(
            f"{name} is a recurrent cell, but must be a plain network; ppo, pqn and bc take a cell "
            "as memory="
        )


def _check_memory(name: str, value: Any) -> None:
    if isinstance(value, str):
        check_choice(name, value, CELLS)
    elif not isinstance(value, nn.Module) or not hasattr(value, "initialize_carry"):
        raise TypeError(
            f'{name} must be "gru", "lstm" or a Flax cell, such as flax.linen.GRUCell(64); got '
            f"{value!r}"
        )


def _check_convolutions(name: str, value: Any) -> None:
    for layer in value:
        if not isinstance(layer, tuple) or len(layer) != 3:
            raise TypeError(f"{name} must be like ((16, 3, 1),), with three numbers for each layer")
        for size in layer:
            check_size(name, size)


def check_loss(name: str, value: Any) -> None:
    """Refuses an algorithm's whole loss, where a function of predictions and targets is due."""
    if inspect.isfunction(value):
        try:
            inspect.signature(value).bind(0, 0)
        except TypeError:
            raise TypeError(
                f"{name} must take predictions and targets; to replace the whole loss, pass "
                "overrides={'loss': ...}"
            ) from None


def has_network(settings: Mapping[str, Any]) -> bool:
    """Whether some settings hold a module of the user's, other than a cell."""
    return any(isinstance(x, nn.Module) for name, x in settings.items() if name != "memory")


def check_online(config: "Config", *, is_trained: bool) -> None:
    """Refuses an offline learner's settings that would silently go wrong in an env."""
    from_data = {"reward_normalization": config.reward_normalization, "calibrate": config.calibrate}
    for name in (name for name, value in from_data.items() if value and not is_trained):
        raise ValueError(
            f"config.{name} takes its numbers from data, so train on data first, and then give "
            "that run's state; or leave it unset"
        )
    if (
        isinstance(config, Offline)
        and config.reward_shift
        and config._span > 1
        and config.discount == 1
    ):
        raise ValueError("in an env, reward_shift over several steps needs a discount below 1")


def network(doc: str) -> Any:
    """A Flax module of the user's, in place of a default network."""
    return setting(None, doc, static=True, check=_check_network)


def overrides(*names: str) -> Any:
    """The user's functions in place of these, which are marked `replaceable`."""

    def check(field: str, given: Any) -> None:
        if not isinstance(given, Mapping) or not all(map(callable, given.values())):
            raise TypeError(f"{field} must map names to functions, got {given!r}")
        for name in given.keys() - set(names):
            raise ValueError(f"{field} has {name!r}, but may have {listed}{nearest(name, names)}")

    listed = ", ".join(f"`{name}`" for name in names)
    return setting(None, f"Your own functions, by name, for {listed}.", static=True, check=check)


# Optimising.
learning_rate = _shared("The learning rate of every optimiser, before any decay.", low=0)
max_grad_norm = _shared("If set, each optimiser's gradient is clipped to this norm.", above=0)
optimizer = _shared(
    "A function from a learning rate to an optax optimiser.", static=True, check=_check_optimizer
)
actor_learning_rate = _shared("The actor's learning rate, before any decay.", low=0)
actor_decay_updates = _shared(
    "If set, the actor's learning rate also falls along a cosine over this many updates.", low=1
)
actor_period = _shared("The actor steps in the last of every so many updates.", low=1)
critic_warmup = _shared(
    "The updates before the actor starts to learn, so that an untrained critic cannot spoil it.",
    low=0,
)

# Targets.
discount = _shared("The discount factor, γ.", low=0, high=1)
time_gaps = _shared("Whether a step's discount is γ to the power of its `time_diff`.", static=True)
target_rate = _shared("The target networks' Polyak coefficient, τ.", above=0, high=1)
loss = _shared(
    'The TD loss ℓ: "mse", "huber" (δ = 1), or a function from predictions and targets to a loss '
    "each.",
    static=True,
    check=check_loss,
)

# Networks and their inputs.
hidden = _shared("The widths of each default network's hidden ReLU layers.", low=1, static=True)
normalize_observations = _shared(
    "Whether observations are standardised: by the statistics of the data that a run starts on, or "
    "else by running ones from the batches.",
    static=True,
)
clip_observations = _shared("If set, standardised observations are kept within ± this.", above=0)
normalize_rewards = _shared(
    'Whether rewards are divided by a running size of the returns. With "auto" they are, unless a '
    "setting in the env's unit is given: a fixed temperature, a range, a scale or a shift.",
    static=True,
)
return_size = _shared(
    "How large the returns are in the unit that results. Temperatures, thresholds and penalties "
    "are in that unit.",
    above=0,
)
memory = _shared(
    'If set, a recurrent cell before the networks: "gru", "lstm", or a Flax cell of your own.',
    static=True,
    check=_check_memory,
)
memory_size = _shared("The width of that cell, and of the layer before it.", low=1, static=True)

# Replay.
batch_size = _shared("The transitions in each update's batch.", low=1, static=True)
buffer_size = _shared("The replay buffer's capacity.", low=1, high=2**30, static=True)
replay = _shared(
    'How batches are drawn: "uniform", "prioritized", or "none" for the envs\' latest step alone.',
    static=True,
)
n_step = _shared("How many steps of reward a target sums before it bootstraps.", low=1, static=True)
priority_exponent = _shared("Prioritised replay's exponent, α.", low=0, high=1)

# Q-learning.
epsilon_start = _shared("The initial probability of a random action, ε.", low=0, high=1)
epsilon_end = _shared("The final ε.", low=0, high=1)
epsilon_steps = _shared("The env steps over which ε is annealed.", low=1)
epsilon_hold = _shared("The steps for which a random action is repeated.", low=1, static=True)
dueling = _shared("Whether the default Q-network is a dueling one.", static=True)
double = _shared("Whether the online network chooses the next action: double DQN.", static=True)

# Actor-critics.
temperature = _shared("The entropy coefficient α, or its initial value if it is learned.", low=0)
learn_temperature = _shared("Whether α is learned.", static=True)
target_entropy = _shared("The entropy that α aims for; by default minus the size of an action.")
num_critics = _shared("The number of critics.", low=1, static=True)
layer_norm = _shared("Whether the default critics have layer normalisation.", static=True)
critic_dropout = _shared(
    "The default critics' dropout rate. It is on in targets and in the actor's loss too.",
    low=0,
    high=0.99,
    static=True,
)
noise_correlation = _shared(
    "If set, the exploration noise's correlation from each step to the next.", low=0, high=0.9999
)

# Rollouts.
rollout_steps = _shared("The steps of each env in a rollout.", low=1, static=True)
epochs = _shared("The passes over each rollout.", low=1, static=True)
minibatches = _shared("The minibatches in each pass.", low=1, static=True)
return_lambda = _shared("The λ of the returns.", low=0, high=1)

# Flows.
chunk_size = _shared("The actions that are drawn together, h.", low=1, static=True)
flow_steps = _shared("The Euler steps from noise to actions.", low=1, static=True)
padding_weight = _shared(
    "The weight of a chunk's steps past the episode's end, which hold its last action.", low=0
)
velocity = functools.partial(
    network, "From (an observation's features, a chunk as one vector, t) to the chunk's velocity."
)

# Teams.
agent_weights = _shared(
    'A team\'s networks: "shared" by all agents, shared "with_id" so that they can tell who they '
    'act for, or "separate".',
    static=True,
)
mixer = _shared(
    "With \"vdn\", the sum of the agents' values is fitted to the team's reward. Unset, each "
    "agent's is fitted to its own.",
    static=True,
)

# Cloning.
warmup_updates = _shared("The updates over which the learning rate rises linearly from 0.", low=0)
dropout = _shared("The dropout rate.", low=0, high=0.99)
anchor = _shared('Whether a uniformly drawn step is its window\'s "start" or "end".', static=True)
max_weight = _shared("The cap on the weights of the actor's loss.", above=0)


_IN_THE_ENVS_UNIT = (
    *("reward_normalization", "reward_divisor", "reward_scale", "reward_shift"),
    *("min_value", "max_value"),
)


class _Absent:
    """What shared code reads in a config that lacks one of these settings. They are no fields."""

    clip_observations: float | None = None
    normalize_rewards: Any = False
    reward_normalization: str | None = None
    reward_divisor: float | None = None
    reward_scale: float | None = None
    reward_shift: float | None = None
    clip_rewards: float | None = None
    calibrate: bool = False
    actor_decay_updates: int | None = None
    time_gaps: bool = False
    n_step: int = 1
    chunk_size: int = 1
    encoder: Any = None
    replay: str = "uniform"
    frame_stack: int | None = None
    hindsight: str | None = None
    epsilon_schedule: str = "linear"
    epsilon_coin: str = "agent"
    target_unit: str = "updates"
    memory: Any = None
    agent_weights: str | None = None
    mixer: str | None = None
    global_critic: bool = False
    overrides: Mapping[str, Callable[..., Any]] | None = None


class Config(_Absent, Settings, kw_only=True):
    """The settings that every built-in algorithm has."""

    learning_rate: float = learning_rate(3e-4)
    decay_updates: int | None = setting(
        None, "If set, every learning rate falls linearly over this many calls of `update`.", low=1
    )
    decay_to: float = setting(0.0, "The share of a rate that is left after decay.", low=0, high=1)
    max_grad_norm: float | None = max_grad_norm(None)
    optimizer: Callable[..., optax.GradientTransformation] = optimizer(optax.adam)
    convolutions: tuple[tuple[int, int, int], ...] | None = setting(
        None,
        "The channels, kernel size and stride of each layer of the default encoder, which then "
        "takes every grid that is large enough. Unset, images go through the Nature CNN.",
        static=True,
        check=_check_convolutions,
    )
    encoder_width: int = setting(
        512, "The features that the default encoder gives for each image.", low=1, static=True
    )
    compute_dtype: Literal["float32", "bfloat16"] = setting(
        "float32",
        "What the default networks' hidden layers compute in. Weights and outputs stay in float32.",
        static=True,
    )
    normalize_observations: bool = normalize_observations(True)
    scale_observations: bool = setting(
        False, "Whether bounded observations are mapped onto [−1, 1] instead.", static=True
    )
    divide_bytes: Literal["auto", True, False] = setting(
        "auto",
        'Whether uint8 observations other than images are divided by 255. With "auto", codes and '
        "counts are not, and nor is anything that is standardised.",
        static=True,
    )
    floats_as_images: bool = setting(
        False,
        "Whether floats of at least 36 × 36 are an image even if their bounds pass ±1. An image "
        "gets a CNN, and is not standardised.",
        static=True,
    )

    @property
    def _span(self) -> int:
        """The most steps in a row of a batch."""
        return max(self.n_step, self.chunk_size)

    @property
    def _standardizes(self) -> bool:
        return self.normalize_observations and not self.scale_observations

    @property
    def _sizes_returns(self) -> bool:
        """Whether rewards are divided by a `ReturnSize`."""
        if self.normalize_rewards != "auto":
            return bool(self.normalize_rewards)
        is_scaled = any(vars(self).get(name) is not None for name in _IN_THE_ENVS_UNIT)
        return not is_scaled and vars(self).get("learn_temperature", True)


class OffPolicy(Config, kw_only=True):
    """The settings of an algorithm that learns from replay."""

    discount: float = discount(0.99)
    hidden: tuple[int, ...] = hidden((256, 256))
    clip_observations: float | None = clip_observations(10.0)
    normalize_rewards: Literal["auto", True, False] = normalize_rewards("auto")
    return_size: float = return_size(10.0)
    batch_size: int = batch_size(256)
    buffer_size: int = buffer_size(1_000_000)
    replay: Literal["uniform", "prioritized", "none"] = replay("uniform")
    n_step: int = n_step(1)
    frame_stack: int | None = setting(
        None,
        "If each observation is a stack of this many frames, replay keeps each frame only once.",
        low=1,
        static=True,
    )
    priority_exponent: float = priority_exponent(0.6)
    priority_correction: float = setting(
        0.4, "The initial exponent of its importance weights, β.", low=0, high=1
    )
    priority_updates: int = setting(100_000, "The updates over which β rises to 1.", low=1)
    hindsight: Literal["future", "final", "episode"] | None = setting(
        None,
        'If set, replay relabels goals with ones that the episode achieved: at a "future" step, at '
        'its "final" step, or anywhere in the "episode".',
        static=True,
    )
    hindsight_share: float = setting(0.8, "The share of a batch that is relabelled.", low=0, high=1)
    goal_reward: Callable[..., Any] | None = setting(
        None,
        "A JAX function from one achieved and one desired goal to the reward. By default, the "
        "env's `compute_reward`.",
        static=True,
    )
    goal_terminated: Callable[..., Any] | None = setting(
        None,
        "Likewise, to whether the episode ends. By default, any `compute_terminated` of the env.",
        static=True,
    )

    def validate(self) -> None:
        super().validate()
        check_size("buffer_size", self.buffer_size, low=self.batch_size)
        check_size("n_step", self.n_step, high=self.buffer_size)
        for name in ("n_step", "chunk_size") if self.replay == "none" else ():
            if (steps := getattr(self, name)) > 1:
                raise ValueError(f"{name} must be 1 when replay is 'none', got {steps}")
        plain = {"replay": "uniform", "n_step": 1, "chunk_size": 1, "frame_stack": None}
        for name, value in plain.items() if self.hindsight else ():
            if (own := getattr(self, name)) != value:
                raise ValueError(f"{name} must be {value!r} with hindsight, got {own!r}")
        for name in () if self.hindsight else ("goal_reward", "goal_terminated"):
            if vars(self)[name] is not None:
                raise ValueError(f'{name} is used only with hindsight, as in hindsight="future"')


class Offline(OffPolicy, kw_only=True):
    """Those of one that is made to start on data. It learns from scale · r / unit + shift."""

    return_size: float = return_size(100.0)
    reward_normalization: Literal["d4rl", "std"] | None = setting(
        None,
        'If set, rewards are divided by this statistic of the data. "d4rl" makes the best and the '
        'worst episode\'s returns differ by 1,000, and "std" gives a standard deviation of 1.',
        static=True,
    )
    reward_scale: float | None = setting(
        None, "If set, what rewards are then multiplied by. Q is in the unit that results.", above=0
    )
    reward_shift: float | None = setting(
        None, "If set, what is then added to each reward, such as −1 where only the goal pays."
    )

    def validate(self) -> None:
        super().validate()
        if self.normalize_rewards is True and self.reward_normalization:
            raise ValueError("reward_normalization takes the place of normalize_rewards=True")


class OnPolicy(Config, kw_only=True):
    """The settings of an algorithm that learns from whole rollouts."""

    discount: float = discount(0.99)
    clip_observations: float | None = clip_observations(10.0)
    rollout_steps: int = rollout_steps(256)
    epochs: int = epochs(10)
    minibatches: int = minibatches(4)


class ModelFree(OnPolicy, kw_only=True):
    """Those of one that needs no model of the env, and so may have a memory or act for a team."""

    memory: Literal["gru", "lstm"] | nn.RNNCellBase | None = memory(None)
    memory_size: int = memory_size(64)
    sequence_steps: int | None = setting(
        None,
        "With `memory`, the length of backpropagation through time. By default the whole rollout, "
        "or as much of it as gives each minibatch a sequence.",
        low=1,
        static=True,
    )
    agent_weights: Literal["shared", "with_id", "separate"] = agent_weights("shared")

    def validate(self) -> None:
        super().validate()
        if (steps := self.sequence_steps) is None:
            return
        if self.memory is None:
            raise ValueError('sequence_steps is used only with memory, as in memory="gru"')
        if self.rollout_steps % steps:
            raise ValueError(
                f"sequence_steps must divide rollout_steps = {self.rollout_steps}, got {steps}"
            )


class Supervised(Config, kw_only=True):
    """The settings of an algorithm that clones windows of steps."""

    weight_decay: float = setting(
        1e-4,
        "Decoupled weight decay, as in AdamW, on every parameter and for any optimiser.",
        low=0,
    )
    encoder: nn.Module | None = network(
        "A Flax module from a batch of observations to a vector each. By default images go through "
        "the Nature CNN, and all else is flattened."
    )
    top_fraction: float = setting(
        1.0,
        "Learn from the best episodes only, up to this share of the steps. Statistics are of all.",
        above=0,
        high=1,
        static=True,
    )
    replacement: bool = setting(
        True, "If false, each epoch goes through all steps in a new order.", static=True
    )


class Imitation(Config, kw_only=True):
    """The settings of an algorithm that clones unlabelled data, weighted by an expert's."""

    learning_rate: float = learning_rate(3e-4, doc="The learning rate of all but the actor.")
    actor_learning_rate: float = actor_learning_rate(1e-3)
    actor_decay_updates: int | None = actor_decay_updates(1_000_000)
    discount: float = discount(0.99)
    target_rate: float = target_rate(0.005)
    inverse_temperature: float = setting(
        4.0, "The inverse temperature of the actor's weights. More prefers high scores.", low=0
    )
    advantage_weight: float = setting(1 / 3, "The advantage's weight in relative scores, κ.", low=0)
    max_weight: float = max_weight(10_000.0)
    weighting: Literal["relative", "absolute"] = setting(
        "relative", 'Whether scores are "relative" to the batch, or "absolute".', static=True
    )
    hidden: tuple[int, ...] = hidden((256, 256))
    batch_size: int = batch_size(1024, doc="The transitions in a batch from each dataset.")
