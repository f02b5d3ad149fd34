"""The network of Decision Transformer (Chen et al., 2021), with the names of the authors' code."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from jaxrl.networks.dropout import Dropout, drop
from jaxrl.networks.mlp import torch_init
from jaxrl.networks.transformer import Transformer, layer_norm


class Prediction(struct.PyTreeNode):
    """What the network predicts at each step of a window, or should. Axes are (batch, context, ·).

    Attributes:
        action: Continuous actions in [−1, 1], flattened. For discrete ones, logits; and as the
            target, one-hot vectors.
        observation: The next observation, normalised and flattened, if it is predicted.
        return_to_go: The next one, scaled, if it is predicted.
    """

    action: Any
    observation: Any = None
    return_to_go: Any = None


class DecisionNetwork(nn.Module):
    """A causal transformer over tokens for the return, state and action of each step.

    Attributes:
        width: The size of a token.
        layers: The transformer's blocks.
        heads: The attention heads of each.
        timesteps: The rows of the timestep table. Later steps use its last.
        features: The size of an encoded observation.
        actions: The size of a continuous action, or the number of discrete ones.
        discrete: Whether actions come as one-hot vectors.
        predicted_state: The size of the next-observation head, or 0 for none.
        predict_return: Whether there is a head for the next return.
        dtype: What the transformer computes in.
    """

    width: int
    layers: int
    heads: int
    timesteps: int
    features: int
    actions: int
    discrete: bool
    predicted_state: int
    predict_return: bool
    dtype: str | None = None

    def setup(self) -> None:
        width, normal = self.width, nn.initializers.normal(1)
        self.embed_timestep = nn.Embed(self.timesteps, width, embedding_init=normal)
        self.embed_return, self.embed_state = _linear(1, width), _linear(self.features, width)
        self.embed_action = (
            nn.Embed(self.actions, width, embedding_init=normal)
            if self.discrete
            else _linear(self.actions, width)
        )
        self.embed_ln = layer_norm("embed_ln")
        self.transformer = Transformer(self.layers, self.heads, self.dtype)
        self.action_head = _linear(width, self.actions, "predict_action.0")
        self.state_head = _linear(width, self.predicted_state, "predict_state")
        self.return_head = _linear(width, 1, "predict_return")

    def __call__(
        self,
        returns: jax.Array,
        states: jax.Array,
        actions: jax.Array,
        timesteps: jax.Array,
        valid: jax.Array,
        noise: Dropout | None = None,
    ) -> Prediction:
        """Predicts for each step of a batch of windows. Continuous actions are not yet squashed."""
        tokens = self.tokens(timesteps, returns, states, actions)
        x = drop(noise, 0, tokens.reshape(len(tokens), -1, self.width))
        valid, noise = jnp.repeat(valid, 3, axis=1), noise and noise.at(1)
        if not (self.predicted_state or self.predict_return):
            at_states = self.transformer(x, valid, noise, slice(1, None, 3))
            return Prediction(self.action_head(at_states))
        x = self.transformer(x, valid, noise)
        return Prediction(
            self.action_head(x[:, 1::3]),
            self.state_head(x[:, 2::3]) if self.predicted_state else None,
            self.return_head(x[:, 2::3]) if self.predict_return else None,
        )

    def tokens(
        self, timesteps: jax.Array, returns: Any = None, states: Any = None, actions: Any = None
    ) -> jax.Array:
        """Embeds those of the three that are given, along a new axis before the last."""
        parts = [] if returns is None else [self.embed_return(returns[..., None])]
        parts += [] if states is None else [self.embed_state(states)]
        if actions is not None and self.discrete:
            parts.append(actions @ self.embed_action.embedding)
        elif actions is not None:
            parts.append(self.embed_action(actions))
        time = self.embed_timestep(jnp.clip(timesteps, 0, self.timesteps - 1))
        return self.embed_ln(jnp.stack(parts, axis=-2) + time[..., None, :])

    def last_action(self, tokens: jax.Array, valid: Any) -> jax.Array:
        """The action head's output after one sequence of tokens, which ends with a state's."""
        last = self.transformer(tokens[None], valid[None], None, slice(-1, None))
        return self.action_head(last[0, 0])


def _linear(inputs: int, outputs: int, name: str | None = None) -> nn.Module:
    return nn.Dense(outputs, name=name, **torch_init(inputs))
