"""AlphaZero's learning, flow matching and flow Q-learning in plain PyTorch, a row at a time."""

import itertools

import torch
from torch import nn


def gelu_mlp(*sizes):
    layers = [x for pair in itertools.pairwise(sizes) for x in (nn.Linear(*pair), None)]
    return nn.Sequential(*(x or nn.GELU("tanh") for x in layers[:-1]))


class NormedMLP(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.add_module("0", nn.Linear(inputs, width))
        self.add_module("norm0", nn.LayerNorm(width))
        self.add_module("2", nn.Linear(width, outputs))

    def forward(self, x):
        first, norm, last = self.children()
        return last(norm(first(x)).relu())


@torch.no_grad()
def game_results(network, rows, envs, discount, lambda_, bootstrap):
    """Each row's value target, or None. A row's successor in its env is `envs` rows on."""

    def result(i):
        if rows.terminated[i]:
            return rows.reward[i]
        sign = 1 if rows.player[i] == rows.next_player[i] else -1
        guess = network(rows.next_observation[i])[-1]
        if rows.truncated[i] or i + envs >= len(rows.reward) or rows.is_random[i + envs]:
            return rows.reward[i] + sign * discount * guess if bootstrap else None
        if (later := result(i + envs)) is None:
            return None
        return rows.reward[i] + sign * discount * torch.lerp(guess, later, lambda_)

    return [None if rows.is_random[i] else result(i) for i in range(len(rows.reward))]


def alphazero_loss(network, rows, results, chosen, value_weight):
    total = 0
    for i in chosen:
        outputs, legal = network(rows.observation[i]), rows.mask[i]
        total -= rows.weights[i][legal] @ outputs[:-1][legal].log_softmax(0)
        total += 0 if results[i] is None else value_weight * (outputs[-1] - results[i]) ** 2
    return total / len(chosen)


def flow_loss(velocity, states, chunks, inside, noises, times, padding_weight):
    """`chunks` has axes (row, step, entry). Steps past the end repeat the last action."""
    total = 0
    for state, chunk, counts, x0, t in zip(states, chunks, inside, noises, times, strict=True):
        own = list(chunk[counts])
        a = torch.cat(own + own[-1:] * (len(chunk) - len(own)))
        errors = velocity(torch.cat([state, (1 - t) * x0 + t * a, t[None]])) - (a - x0)
        squares = errors.reshape(chunk.shape).square()
        total += squares[counts].sum() + padding_weight * squares[~counts].sum()
    return total / chunks.numel()


@torch.no_grad()
def follow(velocity, states, x, steps):
    for i in range(steps):
        x = x + velocity(torch.cat([states, x, torch.full((len(x), 1), i / steps)], 1)) / steps
    return x


def fql_losses(networks, targets, rows, noise, config):
    """Each network's loss. `rows.discount` is γ to the power of a chunk's steps."""

    def mean_q(critics, states, chunks):
        return sum(critics[x](torch.cat([states, chunks], 1))[:, 0] for x in ("q1", "q2")) / 2

    def act(states, z):
        return networks["actor"](torch.cat([states, z], 1))

    states, chosen = rows.observation, act(rows.observation, noise.actor)
    with torch.no_grad():
        following = act(rows.next_observation, noise.target).clamp(-1, 1)
        later = mean_q(targets, rows.next_observation, following)
        y = rows.reward + ~rows.terminated * rows.discount * later
        proposed = chosen.clamp(-1, 1).reshape(rows.chunks.shape)
        taken = rows.chunks.where(rows.inside[..., None], proposed).flatten(1)
    counts = rows.inside.all(1) | rows.terminated
    errors = {x: networks[x](torch.cat([states, taken], 1))[:, 0] - y for x in ("q1", "q2")}
    losses = {name: error[counts].square().sum() / len(y) for name, error in errors.items()}

    cloned = follow(networks["flow"], states, noise.actor, config.flow_steps).clamp(-1, 1)
    q = mean_q(networks, states, chosen.clamp(-1, 1))
    q = q / q.abs().mean().detach() if config.normalize_q else q
    distance = nn.functional.mse_loss(chosen, cloned)
    if config.normalize_distance:
        squares = (cloned.reshape(rows.chunks.shape) - rows.chunks).square() * rows.inside[
            ..., None
        ]
        distance = distance / (squares.mean((1, 2)) + 1e-4).double().prod() ** (1 / len(y))
    losses["actor"] = config.cloning_weight * distance - q.mean()
    flow = networks["flow"], states, rows.chunks, rows.inside, noise.flow, noise.time
    return losses | {"flow": flow_loss(*flow, config.padding_weight)}
