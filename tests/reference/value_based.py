"""The losses of QR-DQN, Rainbow, PQN and discrete SAC in plain PyTorch."""

import collections
import itertools

import torch
from torch import nn
from torch.nn import functional


def layer_norm_mlp(*sizes):
    layers = collections.OrderedDict()
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        layers[str(2 * i)] = nn.Linear(inputs, outputs)
        if i < len(sizes) - 2:
            layers[f"norm{i}"], layers[f"relu{i}"] = nn.LayerNorm(outputs), nn.ReLU()
    return nn.Sequential(layers)


def quantile_losses(predicted, targets, threshold):
    """One for each row and predicted quantile."""
    columns = []
    for i, own in enumerate(predicted.T):
        level, own = (i + 0.5) / predicted.shape[1], own[:, None].expand_as(targets)
        huber = functional.huber_loss(own, targets, reduction="none", delta=threshold)
        columns.append(((level - (targets < own).float()).abs() * huber).mean(1))
    return torch.stack(columns, 1)


def legal(values, mask):
    return values.masked_fill(~mask, -torch.inf)


def qr_dqn_losses(network, target, batch, discount, actions, threshold):
    rows = torch.arange(len(batch.reward))

    def quantiles(net, observation):
        return net(observation).view(len(rows), actions, -1)

    with torch.no_grad():
        chosen = legal(quantiles(network, batch.next_observation).mean(2), batch.next_mask).argmax(
            1
        )
        later = quantiles(target, batch.next_observation)[rows, chosen]
        targets = batch.reward[:, None] + discount * ~batch.terminated[:, None] * later
    predicted = quantiles(network, batch.observation)[rows, batch.action]
    return quantile_losses(predicted, targets, threshold).sum(1)


class NoisyLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), 0.5 / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), 0.5 / inputs**0.5))

    def forward(self, x):
        inward, outward = (e.sign() * e.abs().sqrt() for e in self.noise)
        return super().forward(x) + ((x * inward) @ self.weight_sigma.T + self.bias_sigma) * outward


class Rainbow(nn.Module):
    """A dueling network with one hidden layer in each stream."""

    def __init__(self, inputs, width, actions, atoms):
        super().__init__()
        self.advantage, self.value = (
            nn.Sequential(NoisyLinear(inputs, width), nn.ReLU(), NoisyLinear(width, size * atoms))
            for size in (actions, 1)
        )

    def set_noise(self, noise):
        for layer in (x for x in self.modules() if isinstance(x, NoisyLinear)):
            *layer.noise, noise = noise.tensor_split([layer.in_features, sum(layer.weight.shape)])

    def forward(self, x):
        value = self.value(x)[:, None]
        advantage = self.advantage(x).view(len(x), -1, value.shape[2])
        return (value + advantage - advantage.mean(1, keepdim=True)).log_softmax(2)


def rainbow_losses(network, target, batch, discount, atoms):
    """With the projection as Bellemare et al. list it: by the atoms below and above."""
    rows, gap = torch.arange(len(batch.reward)), atoms[1] - atoms[0]
    with torch.no_grad():
        chosen = legal(network(batch.next_observation).exp() @ atoms, batch.next_mask).argmax(1)
        later = target(batch.next_observation)[rows, chosen].exp()
        projected = torch.zeros(len(rows), len(atoms) + 1)
        for i, j in itertools.product(rows, range(len(atoms))):
            moved = batch.reward[i] + discount * ~batch.terminated[i] * atoms[j]
            place = (moved.clamp(atoms[0], atoms[-1]) - atoms[0]) / gap
            projected[i, int(place)] += later[i, j] * (1 - place.frac())
            projected[i, int(place) + 1] += later[i, j] * place.frac()
    return -(projected[:, :-1] * network(batch.observation)[rows, batch.action]).sum(1)


@torch.no_grad()
def pqn_targets(network, batch, discount, lambda_, envs):
    most = legal(network(batch.next_observation), batch.next_mask).max(1).values
    returns = torch.zeros_like(most)
    for i in reversed(range(len(most))):
        later = most[i] if i + envs >= len(most) or batch.truncated[i] else returns[i + envs]
        mixed = lambda_ * later + (1 - lambda_) * most[i]
        returns[i] = batch.reward[i] + (0 if batch.terminated[i] else discount * mixed)
    return returns


def soft_values(actor, critics, observation, mask, alpha):
    """V and the entropy of discrete SAC."""
    policy = torch.distributions.Categorical(logits=legal(actor(observation), mask))
    q = torch.minimum(*(critic(observation) for critic in critics)).detach()
    return (policy.probs * q).sum(1) + alpha * policy.entropy(), policy.entropy()
