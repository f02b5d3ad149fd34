"""Networks, action distributions, and weight exchange with PyTorch."""

from jaxrl.networks.cnn import CNN, Encoder
from jaxrl.networks.dueling import Dueling
from jaxrl.networks.mlp import MLP
from jaxrl.networks.pytorch import from_state_dict, to_state_dict
from jaxrl.spaces.distributions import Categorical, SquashedNormal

__all__ = [
    "CNN",
    "MLP",
    "Categorical",
    "Dueling",
    "Encoder",
    "SquashedNormal",
    "from_state_dict",
    "to_state_dict",
]
