"""Replay DQN in plain PyTorch."""

import collections
import copy
import itertools
import math
import random

import numpy as np
import torch
from torch import nn

LOSSES = {"huber": nn.HuberLoss, "mse": nn.MSELoss}
OPTIMIZERS = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop, "sgd": torch.optim.SGD}


def mlp(*sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Dueling(nn.Module):
    def __init__(self, inputs, shared, own, actions):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(inputs, shared), nn.ReLU())
        self.value, self.advantage = mlp(shared, own, 1), mlp(shared, own, actions)

    def forward(self, x):
        value, advantage = self.value(self.shared(x)), self.advantage(self.shared(x))
        return value + advantage - advantage.mean(dim=1, keepdim=True)


class DQN:
    def __init__(self, network, criterion, optimizer, discount, double=False, max_grad_norm=None):
        self.network = network
        self.target = copy.deepcopy(network)
        self.criterion = criterion
        self.optimizer = optimizer
        self.discount = discount
        self.double = double
        self.max_grad_norm = max_grad_norm

    def loss(self, observations, actions, rewards, next_observations, terminated, next_mask=None):
        with torch.no_grad():
            next_q = self.target(next_observations)
            chooser = self.network(next_observations) if self.double else next_q
            if next_mask is not None:
                chooser = chooser - 1e9 * (1 - next_mask.float())
            next_value = next_q.gather(1, chooser.argmax(1, keepdim=True)).squeeze(1)
            target = rewards + self.discount * (1 - terminated.float()) * next_value
        q = self.network(observations).gather(1, actions.unsqueeze(1)).squeeze(1)
        return self.criterion(q, target)

    def update(self, batch):
        loss = self.loss(**{name: torch.as_tensor(value) for name, value in batch.items()})
        self.optimizer.zero_grad()
        loss.backward()
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.max_grad_norm)
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def move_target(self, rate=1.0):
        for target, source in zip(self.target.parameters(), self.network.parameters(), strict=True):
            target.lerp_(source, rate)


def train_acrobot(env, seed, episodes=250):
    """The classic recipe. Returns each episode's return and mean loss."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    network = mlp(6, 128, 64, 3)
    agent = DQN(network, nn.HuberLoss(), torch.optim.Adam(network.parameters(), 1e-4), 0.999)
    memory = collections.deque(maxlen=10_000)
    fields = ("observations", "actions", "rewards", "next_observations", "terminated")
    steps, returns, mean_losses = 0, [], []

    for episode in range(episodes):
        observation, _ = env.reset(seed=seed if episode == 0 else None)
        total, losses, done = 0.0, [], False
        while not done:
            if rng.random() < 0.05 + 0.85 * math.exp(-steps / 200):
                action = rng.randrange(3)
            else:
                with torch.no_grad():
                    action = network(torch.as_tensor(observation)).argmax().item()
            following, reward, terminated, truncated, _ = env.step(action)
            memory.append((observation, action, np.float32(reward), following, terminated))
            if len(memory) >= 128:
                columns = map(np.array, zip(*rng.sample(memory, 128), strict=True))
                losses.append(agent.update(dict(zip(fields, columns, strict=True))))
            observation, done = following, terminated or truncated
            steps, total = steps + 1, total + reward
        if episode % 10 == 0:
            agent.move_target()
        returns.append(total)
        mean_losses.append(float(np.mean(losses)) if losses else math.nan)
    return returns, mean_losses
