"""What algorithms are built from, for your own too."""

from jaxrl.algorithms.parts.batches import Batch
from jaxrl.algorithms.parts.optimizers import gradient, gradient_step
from jaxrl.algorithms.parts.policies import epsilon_greedy
from jaxrl.algorithms.parts.preprocessor import Normalizer, Preprocessor, blank_inputs, inputs
from jaxrl.algorithms.parts.returns import lambda_returns
from jaxrl.algorithms.parts.shortlists import Shortlist

__all__ = [
    "Batch",
    "Normalizer",
    "Preprocessor",
    "Shortlist",
    "blank_inputs",
    "epsilon_greedy",
    "gradient",
    "gradient_step",
    "inputs",
    "lambda_returns",
]
