"""Settings that several algorithms have. Each takes its default, and may take another `doc`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from flax import linen as nn

from jaxrl._helpers.checks import check_size, nearest
from jaxrl.settings import setting


def _shared(doc: str, **options: Any) -> Callable[..., Any]:
    return functools.partial(setting, doc=doc, **options)


def _check_optimizer(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function of the learning rate, like optax.adam")


def _check_network(name: str, value: Any) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a flax.linen.Module instance, got {value!r}")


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
