"""Settings that several algorithms have. Each takes its default, and may take another `doc`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from flax import linen as nn

from jaxrl._helpers.checks import check_choice, check_size, nearest
from jaxrl.networks.recurrent import CELLS
from jaxrl.settings import setting


def _shared(doc: str, **options: Any) -> Callable[..., Any]:
    return functools.partial(setting, doc=doc, **options)


def _check_optimizer(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function of the learning rate, like optax.adam")


def _check_network(name: str, value: Any) -> None:
    if not isinstance(value, nn.Module):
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


def check_convolutions(name: str, value: Any) -> None:
    """Checks the layers of a `CNN`."""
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
learning_rate = _shared("The rate of every optimiser, before any decay.", low=0)
decay_updates = _shared("If set, the rate falls linearly over this many updates.", low=1)
decay_to = _shared("The share of the rate that is left after that.", low=0, high=1)
max_grad_norm = _shared("If set, each optimiser's gradient is clipped to this norm.", above=0)
optimizer = _shared(
    "A function from a learning rate to an optax optimiser.", static=True, check=_check_optimizer
)
actor_learning_rate = _shared("The actor's rate, before any decay.", low=0)
actor_decay_updates = _shared(
    "If set, the actor's rate falls along a cosine over this many updates.", low=1
)

# Targets.
discount = _shared("γ.", low=0, high=1)
time_gaps = _shared("Whether a step's discount is γ to the power of its `time_diff`.", static=True)
target_rate = _shared("How far the targets move after each update.", above=0, high=1)
loss = _shared(
    'ℓ: "mse", "huber" (δ = 1), or a function from predictions and targets to a loss each.',
    static=True,
    check=check_loss,
)

critic_warmup = _shared(
    "The updates before the actor starts to learn, so that an untrained critic cannot spoil it.",
    low=0,
)
target_noise = _shared("σ, that of the noise on a′.", low=0)
target_noise_clip = _shared("c, the most that this noise can be.", low=0)
exploration_noise = _shared("The exploring noise's standard deviation.", above=0)

# Rewards.
normalize_rewards = _shared(
    'If set, rewards are divided by a number from the data. "d4rl" makes the best and the worst '
    'episode\'s returns differ by 1,000, and "std" gives the rewards a standard deviation of 1.',
    static=True,
)
reward_scale = _shared(
    "What rewards are then multiplied by. Q is in the unit that results.", above=0
)
reward_shift = _shared("What is then added to each reward, such as −1 where only the goal pays.")

# Networks.
hidden = _shared("The widths of each default network's ReLU layers.", low=1, static=True)
compute_dtype = _shared(
    "What the default networks' hidden layers compute in. Weights and outputs stay in float32.",
    static=True,
)
scale_observations = _shared(
    "Whether observations that have finite bounds are mapped onto [−1, 1] first.", static=True
)
divide_bytes = _shared(
    "Whether uint8 observations other than images are divided by 255, or are numbers like any "
    "others. Unset, they are divided; `train` without a config chooses by the space.",
    static=True,
)
normalize_observations = _shared(
    "Whether observations are standardised by the data that it starts on, if any.", static=True
)

# Replay.
batch_size = _shared("Rows per update.", low=1, static=True)
buffer_size = _shared("Rows kept for replay.", low=1, high=2**30, static=True)
replay = _shared(
    'How rows are drawn: "uniform", "prioritized", or "none" for the envs\' latest step alone.',
    static=True,
)
n_step = _shared("How many steps of reward a target sums before it bootstraps.", low=1, static=True)
frame_stack = _shared(
    "If each observation is a stack of this many frames, replay keeps each frame only once.",
    low=1,
    static=True,
)
priority_exponent = _shared("Prioritised odds are absolute errors to this power.", low=0, high=1)
priority_correction = _shared("The first exponent of the weights that undo them.", low=0, high=1)
priority_updates = _shared("Over how many updates that exponent rises to 1.", low=1)

hindsight = _shared(
    'If set, replay swaps goals for ones that the episode achieved: at a "future" step, at its '
    '"final" step, or anywhere in the "episode".',
    static=True,
)
hindsight_share = _shared("The share of a batch whose goals are swapped.", low=0, high=1)
goal_reward = _shared(
    "A JAX function from one achieved and one desired goal to the reward. By default, the env's "
    "`compute_reward`.",
    static=True,
)
goal_terminated = _shared(
    "Likewise, to whether the episode ends. By default, any `compute_terminated` of the env.",
    static=True,
)

# Q-learning.
epsilon_start = _shared("The chance of a random action at first.", low=0, high=1)
epsilon_end = _shared("That chance in the end.", low=0, high=1)
epsilon_steps = _shared("The env steps over which it falls.", low=1)
epsilon_hold = _shared("The steps for which a random action lasts.", low=1, static=True)
target_period = _shared("The updates from one move of the target to the next.", low=1)
double = _shared("Whether the online network chooses the next action.", static=True)
dueling = _shared("Whether the default network is a dueling one.", static=True)

# Soft actor-critics.
temperature = _shared("α, or its first value if it is learned.", low=0)
learn_temperature = _shared("Whether α is learned.", static=True)
target_entropy = _shared("By default, minus the size of an action.")
num_critics = _shared("How many critics the minimum is over.", low=1, static=True)
actor_period = _shared(
    "The updates from one step of the actor and α to the next.", low=1, static=True
)
layer_norm = _shared("Whether the default critics have layer normalisation.", static=True)
critic_dropout = _shared(
    "The default critics' rate of dropout, which is on in targets and in the actor's loss too.",
    low=0,
    high=0.99,
    static=True,
)
noise_correlation = _shared(
    "If set, the correlation of the exploring noise from each step to the next.", low=0, high=0.9999
)

# Rollouts.
rollout_steps = _shared("The steps of each env in a batch.", low=1, static=True)
epochs = _shared("The passes over a batch.", low=1, static=True)
minibatches = _shared("The gradient steps of a pass.", low=1, static=True)
convolutions = _shared(
    "The channels, kernel size and stride of each layer of the default encoder, which then takes "
    "every grid that is large enough. Unset, images go through the Nature CNN.",
    static=True,
    check=check_convolutions,
)

# Memory.
memory = _shared(
    'If set, a recurrent cell before the networks: "gru", "lstm", or a Flax cell of your own.',
    static=True,
    check=_check_memory,
)
memory_size = _shared("The width of that cell, and of the layer before it.", low=1, static=True)
sequence_steps = _shared(
    "With `memory`, how many steps a gradient goes back through. By default the whole rollout, or "
    "as much of it as gives each minibatch a sequence.",
    low=1,
    static=True,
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

# Cloning from windows.
warmup_updates = _shared("Update n, from 1, has the share min(n ÷ this, 1) of the rate.", low=0)
weight_decay = _shared("Decoupled, as in AdamW, on every parameter and for any optimiser.", low=0)
dropout = _shared("The rate of dropout.", low=0, high=0.99)
encoder = functools.partial(
    network,
    "A Flax module from a batch of observations to a vector each. By default images go through "
    "the Nature CNN, and all else is flattened.",
)
top_fraction = _shared(
    "Learn from the best episodes only, up to this share of the steps. Statistics come from all.",
    above=0,
    high=1,
    static=True,
)
anchor = _shared('Whether a uniformly drawn step is its window\'s "start" or "end".', static=True)
replacement = _shared("If false, each epoch goes through all steps in a new order.", static=True)

# Weighted cloning.
max_weight = _shared("The cap on the actor's weights.", above=0)
advantage_weight = _shared("κ, in relative scores.", low=0)
