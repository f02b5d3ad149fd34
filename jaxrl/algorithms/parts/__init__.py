"""What algorithms are built from, for your own too."""

from jaxrl.algorithms.parts.observations import Normalizer, blank_inputs, inputs
from jaxrl.algorithms.parts.optimizing import gradient_step
from jaxrl.algorithms.parts.policies import epsilon_greedy
from jaxrl.algorithms.parts.targets import lambda_returns

__all__ = [
    "Normalizer",
    "blank_inputs",
    "epsilon_greedy",
    "gradient_step",
    "inputs",
    "lambda_returns",
]
