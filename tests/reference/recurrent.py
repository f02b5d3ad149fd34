"""A recurrent network in PyTorch, which plays each episode in a plain loop of its own."""

import numpy as np
import torch


def tensor(array):
    return torch.tensor(np.asarray(array))


def linear(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def normalized(weights, x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weights["scale"], weights["bias"])


def head(weights, x, activation):
    """One hidden layer, with layer normalisation if it has the weights for that."""
    x = linear(weights["0"], x)
    x = normalized(weights["norm0"], x) if "norm0" in weights else x
    return linear(weights["2"], activation(x))


def step(kind, weights, memory, observation):
    """One step of PyTorch's own cell. Its memory is h, or the pair (h, c)."""
    embed, recurrent = weights["embed"], weights["cell"]["recurrent"]
    x = torch.relu(normalized(embed["norm"], linear(embed["embed"], observation)))
    cell = {"gru": torch.nn.GRUCell, "lstm": torch.nn.LSTMCell}[kind](len(x), len(x))
    own = {"weight_ih": embed["gates"]["kernel"].T, "bias_ih": embed["gates"]["bias"]}
    own |= {"weight_hh": recurrent["kernel"].T, "bias_hh": recurrent["bias"]}
    memory = torch.func.functional_call(cell, own, (x, memory))
    return memory, memory[0] if kind == "lstm" else memory


def episodes(ended):
    """The steps of each episode, or part of one, in an env's rollout."""
    return [own for own in np.split(np.arange(len(ended)), np.flatnonzero(ended) + 1) if len(own)]


def play(kind, weights, first, observations, next_observations, ended):
    """The outputs at each observation of one env, and at each next observation."""
    now, later = [], []
    for steps in episodes(ended):
        memory = first if steps[0] == 0 else None
        for t in steps:
            memory, output = step(kind, weights, memory, tensor(observations[t]))
            now.append(output)
            later.append(step(kind, weights, memory, tensor(next_observations[t]))[1])
    return torch.stack(now), torch.stack(later)


def lambda_returns(reward, terminated, ended, next_value, discount, lambda_):
    returns = []
    for t in reversed(range(len(reward))):
        later = next_value[t] if ended[t] or not returns else returns[0]
        mixed = (1 - lambda_) * next_value[t] + lambda_ * later
        returns.insert(0, float(reward[t]) + (0 if terminated[t] else discount) * mixed)
    return torch.stack(returns).detach()
