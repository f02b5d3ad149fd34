"""Scoring actions by their features: f(x, a) = c(x) + φ(x) · ψ(a).

So what is learned of one item carries over to its like, and all items cost one matrix product.
ψ(a) is a tower on the item's features, plus an embedding of its own, as far as it was logged.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import feature_rules, networks
from jaxrl.data import Episodes
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.networks.towers import Tower
from jaxrl.spaces import Candidates, Discrete, Features, Items, Spec, labels_of, own_features
from jaxrl.types import PyTree

# The length of φ and ψ.
WIDTH = 32
# An item's own embedding counts by a half once it has been logged so often.
_HALF_TRUST = 300
_MOST_TYPED = 100_000


class ItemInputs(struct.PyTreeNode):
    """What the networks are told of the actions.

    Attributes:
        types: Those of the items' or the candidates' features, if they have any.
        table: Each item's typed features.
        place: Each item's row among the embeddings.
        trust: What that embedding is multiplied by.
    """

    types: FeatureTypes | None = None
    table: Any = None
    place: Any = None
    trust: Any = None

    @classmethod
    def of(cls, space: Discrete) -> Self:
        """Before `fit`, features are left as they are."""
        if isinstance(space, Candidates):
            return cls(FeatureTypes.neutral(space.features))
        ids = cls(place=jnp.arange(space.n), trust=jnp.ones(space.n, jnp.float32))
        if not isinstance(space, Items):
            return ids
        return ids._typed(space, FeatureTypes.neutral(space.features))

    def fit(self, data: Episodes) -> Self:
        """Types the features, and counts how often each item was logged."""
        if isinstance(space := data.spec.action, Candidates):
            some = slice(None, None, -(-data.steps * space.n // _MOST_TYPED))
            values = space._parted(data.observation[some])[1][data.mask[some]]
            return self.replace(types=feature_rules.of_values(space.features, values))
        if not isinstance(space, Items):
            return self
        counts = np.bincount(data.action - space.start, minlength=space.n)
        own = self.replace(trust=jnp.asarray(counts / (counts + _HALF_TRUST), jnp.float32))
        return own._typed(space, feature_rules.of_values(space.features, space.values))

    def moved(self, old: Items, new: Items) -> Self:
        """The same for other items, whose features are in the same space."""
        places = old._positions(labels_of(new))
        own = self.replace(place=self.place[places], trust=self.trust[places] * (places >= 0))
        return own._typed(new, self.types)

    def _typed(self, space: Items, types: Any) -> Self:
        return self.replace(types=types, table=_typed(types, space.features, space.values))


def have_features(space: Any) -> bool:
    return isinstance(space, Items | Candidates)


def own_spec(spec: Spec) -> Spec:
    """The spec of what the first tower sees: a row's own features, and none of the actions'."""
    if not have_features(spec.action):
        return spec
    return Spec(own_features(spec.observation, spec.action), Discrete(1))


def own_data(data: Episodes) -> Episodes:
    """Likewise the data, which is then fit only to take statistics of."""
    if not isinstance(space := data.spec.action, Candidates):
        return data
    own = data._with_rows(observation=space._parted(data.observation)[0])
    return own._replace(spec=own_spec(data.spec))


def offered(state: Any, space: Items | Candidates) -> Any:
    """A state that chooses among other items, or among more or fewer candidates."""
    old, own = state.spec.action, own_spec(state.spec).observation
    if isinstance(space, Candidates):
        spec = dataclasses.replace(state.spec, observation=space._beside(own), action=space)
        return state.replace(spec=spec)
    spec = dataclasses.replace(state.spec, action=space)
    return state.replace(spec=spec, items=state.items.moved(old, space))


class Scores(struct.PyTreeNode):
    """Two towers with their weights, which give `blocks` scores for each action."""

    state: Any
    params: PyTree
    blocks: int = struct.field(pytree_node=False, default=1)

    def init(self, key: jax.Array) -> PyTree:
        """Returns initial weights, under which every score is 0."""
        keys, space = draws.split(key, 3), self.state.spec.action
        params = {"rows": self._rows(None).init(keys[0])}
        if have_features(space):
            params["items"] = self._items().init(keys[1])
        if not isinstance(space, Candidates):
            params["own"] = draws.normal(keys[2], (space.n, WIDTH)) * (not have_features(space))
        return params

    def __call__(self, observation: PyTree, action: Any = None) -> jax.Array:
        """Scores of shape (…, blocks, actions); or for one action in each row, (…, blocks)."""
        space, inputs = self.state.spec.action, self.state.items
        index = None if action is None else (action - space.start)[..., None]
        if isinstance(space, Candidates):
            observation, raw = space._parted(observation)
            if index is not None:
                raw = jnp.take_along_axis(raw, index[..., None], axis=-2)
            typed = inputs.types(space.features, raw.reshape(-1, raw.shape[-1]))
            psi = self._described(typed).reshape(*raw.shape[:-1], WIDTH)
        else:
            table, place, trust = jax.tree.map(
                lambda x: x if index is None else x[index],
                (inputs.table, inputs.place, inputs.trust),
            )
            psi = trust[..., None] * self.params["own"][place]
            psi = psi if table is None else psi + self._described(table)
        outputs = self._rows(self.params["rows"])(observation)
        outputs = outputs.reshape(*outputs.shape[:-1], self.blocks, 1 + WIDTH)
        form = "...bw,kw->...bk" if psi.ndim == 2 else "...bw,...kw->...bk"
        scores = outputs[..., :1] + jnp.einsum(form, outputs[..., 1:], psi) / WIDTH**0.5
        return scores if action is None else scores[..., 0]

    def _rows(self, params: PyTree) -> networks.Model:
        default = functools.partial(Tower, starts_at_zero=True)
        return networks.model(self.state, "rows", None, params, self.blocks * (1 + WIDTH), default)

    def _items(self) -> Any:
        features = self.state.spec.action.features
        row = networks.floats(len(features.names) + sum(features.slots))
        return networks.feed_forward("items", Tower(self.state.config.hidden, WIDTH), row, WIDTH)

    def _described(self, typed: jax.Array) -> jax.Array:
        return jnp.asarray(self._items().apply(self.params["items"], (), typed)[1])


@functools.partial(jax.jit, static_argnums=1)
def _typed(types: FeatureTypes, space: Features, values: Any) -> jax.Array:
    return types(space, values)
