"""What observations and actions look like. Spaces are static, and compare by value."""

from jaxrl.spaces.base import Space
from jaxrl.spaces.box import Box, Features
from jaxrl.spaces.discrete import Discrete, MultiDiscrete, labels_of
from jaxrl.spaces.hybrid import Hybrid
from jaxrl.spaces.items import Candidates, Items, own_features
from jaxrl.spaces.names import label_of, listed, natural, plain_name
from jaxrl.spaces.spec import Spec, check_spec, check_structure, check_within

__all__ = [
    "Box", "Candidates", "Discrete", "Features", "Hybrid", "Items", "MultiDiscrete", "Space",
    "Spec", "check_spec", "check_structure", "check_within", "label_of", "labels_of", "listed",
    "natural", "own_features", "plain_name",
]  # fmt: skip
