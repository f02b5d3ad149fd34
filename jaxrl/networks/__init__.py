"""Networks, action distributions, and weight exchange with PyTorch."""

from jaxrl.networks.distributions import Categorical
from jaxrl.networks.mlp import MLP
from jaxrl.networks.pytorch import from_state_dict, to_state_dict

__all__ = ["MLP", "Categorical", "from_state_dict", "to_state_dict"]
