"""DroQ without its dropout, TQC and CrossQ in plain PyTorch, with actions in [−1, 1]."""

import collections
import itertools

import torch
from torch import nn

from tests.reference.sac import SAC
from tests.reference.value_based import quantile_losses


class Delayed(SAC):
    """SAC whose actor steps in every second update, towards the mean of all critics' outputs."""

    updates = 0

    def outputs(self, networks, state, action):
        return torch.cat(
            [networks[name](torch.cat([state, action], 1)) for name in self.critics], 1
        )

    def next_values(self, state, action):
        return self.least_q(self.targets, state, action)[:, None]

    def critic_loss(self, predicted, targets):
        return nn.functional.mse_loss(predicted, targets)

    def learn(self, batch, next_noise, noise):
        self.losses, self.gradients = {}, {}
        with torch.no_grad():
            action, log_prob = self.draw(batch.next_observation, next_noise)
            later = (
                self.next_values(batch.next_observation, action) - self.alpha * log_prob[:, None]
            )
            targets = batch.reward[:, None] + self.discount * ~batch.terminated[:, None] * later
        for name in self.critics:
            predicted = self.networks[name](torch.cat([batch.observation, batch.action], 1))
            self.step(name, self.critic_loss(predicted, targets))
        self.step_actor(batch.observation, noise, lambda values: values.mean(1))
        with torch.no_grad():
            for name, follower in self.targets.items():
                for old, new in zip(follower.parameters(), self.parameters[name], strict=True):
                    old.lerp_(new, self.tau)

    def step_actor(self, state, noise, summary):
        self.updates += 1
        if self.updates % 2 == 0:
            action, log_prob = self.draw(state, noise)
            q = summary(self.outputs(self.networks, state, action))
            self.step("actor", (self.alpha * log_prob - q).mean())
            self.step(
                "temperature", -self.log_alpha * (log_prob.detach() + self.target_entropy).mean()
            )


class TQC(Delayed):
    """It drops two quantiles for each critic."""

    def next_values(self, state, action):
        return self.outputs(self.targets, state, action).sort(1).values[:, : -2 * len(self.critics)]

    def critic_loss(self, predicted, targets):
        return quantile_losses(predicted, targets, 1.0).mean()


class BatchRenorm(nn.Module):
    def __init__(self, size, warmup):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.running_mean, self.running_var = (
            nn.Buffer(torch.zeros(size)),
            nn.Buffer(torch.ones(size)),
        )
        self.updates, self.warmup = nn.Buffer(torch.zeros(())), warmup

    def forward(self, x):
        sigma = (self.running_var + 1e-3).sqrt()
        if not self.training:
            return (x - self.running_mean) / sigma * self.weight + self.bias
        var, mean = torch.var_mean(x, 0, correction=0)
        x = (x - mean) / (var + 1e-3).sqrt()
        var, mean = var.detach(), mean.detach()
        if self.updates >= self.warmup:
            x = x * ((var + 1e-3).sqrt() / sigma).clamp(1 / 3, 3)
            x = x + ((mean - self.running_mean) / sigma).clamp(-5, 5)
        self.running_mean.lerp_(mean, 0.01)
        self.running_var.lerp_(var, 0.01)
        self.updates += 1
        return x * self.weight + self.bias


def renorm_mlp(*sizes, warmup):
    layers = collections.OrderedDict()
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        layers[f"relu{i}"] = nn.ReLU() if i else nn.Identity()
        layers[f"norm{i}"] = BatchRenorm(inputs, warmup)
        layers[str(2 * i)] = nn.Linear(inputs, outputs)
    return nn.Sequential(layers)


class CrossQ(Delayed):
    def train_only(self, *names):
        for name, network in self.networks.items():
            network.train(name in names)

    def learn(self, batch, next_noise, noise):
        self.losses, self.gradients = {}, {}
        self.train_only(*self.critics)
        with torch.no_grad():
            action, log_prob = self.draw(batch.next_observation, next_noise)
        states = torch.cat([batch.observation, batch.next_observation])
        both = torch.cat([states, torch.cat([batch.action, action])], 1)
        halves = {name: self.networks[name](both)[:, 0].chunk(2) for name in self.critics}
        later = torch.minimum(*(own[1] for own in halves.values())).detach() - self.alpha * log_prob
        target = batch.reward + self.discount * ~batch.terminated * later
        for name, (now, _) in halves.items():
            self.step(name, nn.functional.mse_loss(now, target) / 2)
        self.train_only("actor")
        self.step_actor(batch.observation, noise, lambda values: values.min(1).values)


class BatchNorm(nn.BatchNorm1d):
    """PyTorch's own, but with the biased variance in the running statistics, as in Flax."""

    def __init__(self, size):
        super().__init__(size, eps=1e-3, momentum=0.01)
        self.num_batches_tracked = None

    def forward(self, x):
        before, result = self.running_var.clone(), super().forward(x)
        if self.training:
            self.running_var = before.lerp(x.detach().var(0, correction=0), 0.01)
        return result


def unit_mlp(*sizes):
    layers = collections.OrderedDict()
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        layers[f"norm{i}"] = BatchNorm(inputs)
        layers[f"relu{i}"] = nn.ReLU() if i else nn.Identity()
        layers[f"unit{i}"] = nn.Linear(inputs, outputs, bias=i == len(sizes) - 2)
    return nn.Sequential(layers)


class XQC(CrossQ):
    """With seven atoms from −3 to 3."""

    atoms = torch.linspace(-3, 3, 7)

    def outputs(self, networks, state, action):
        pair = torch.cat([state, action], 1)
        return torch.stack(
            [networks[name](pair).softmax(1) @ self.atoms for name in self.critics], 1
        )

    def step(self, name, loss):
        super().step(name, loss)
        for layer in self.networks.get(name, ()):
            if isinstance(layer, nn.Linear):
                layer.weight.data = nn.functional.normalize(layer.weight.data, dim=1)

    def learn(self, batch, next_noise, noise):
        self.losses, self.gradients, rows = {}, {}, len(batch.reward)
        self.train_only(*self.critics)
        with torch.no_grad():
            action, log_prob = self.draw(batch.next_observation, next_noise)
            states = torch.cat([batch.observation, batch.next_observation])
            both = torch.cat([states, torch.cat([batch.action, action])], 1)
            later = [self.targets[name].train()(both)[rows:].softmax(1) for name in self.critics]
            target = torch.zeros(rows, 7)
            for i in range(rows):
                probs = min((own[i] for own in later), key=lambda p: p @ self.atoms)
                for atom, prob in zip(self.atoms, probs, strict=True):
                    future = 0 if batch.terminated[i] else atom - self.alpha * log_prob[i]
                    place = float(batch.reward[i] + self.discount * future) + 3
                    place = min(max(place, 0), 6)
                    below = min(int(place), 5)
                    target[i, below] += prob * (below + 1 - place)
                    target[i, below + 1] += prob * (place - below)
        for name in self.critics:
            self.step(name, nn.functional.cross_entropy(self.networks[name](both)[:rows], target))
        self.losses = {"loss": sum(self.losses.values()) / 2}
        self.train_only("actor")
        self.step_actor(batch.observation, noise, lambda values: values.min(1).values)
        with torch.no_grad():
            for name, follower in self.targets.items():
                for old, new in zip(follower.parameters(), self.parameters[name], strict=True):
                    old.lerp_(new, self.tau)
