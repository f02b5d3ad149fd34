"""ReBRAC, CQL and Cal-QL in plain PyTorch, with actions in [−1, 1]."""

import math

import torch
from torch import distributions, nn

from tests.reference.baselines import Stepper, q

CRITICS = ("q1", "q2")


class NormedCritic(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.depth = len(sizes) - 2
        for i in range(self.depth + 1):
            self.add_module(str(2 * i), nn.Linear(sizes[i], sizes[i + 1]))
        for i in range(self.depth):
            self.add_module(f"norm{i}", nn.LayerNorm(sizes[i + 1]))

    def forward(self, x):
        for i in range(self.depth):
            x = self.get_submodule(f"norm{i}")(self.get_submodule(str(2 * i))(x).relu())
        return self.get_submodule(str(2 * self.depth))(x)


def least(networks, state, action):
    return torch.min(*(q(networks[name], state, action) for name in CRITICS))


class ReBRAC(Stepper):
    def __init__(self, networks, adam, config):
        super().__init__(networks, adam, followed=networks)
        self.config, self.updates = config, 0

    def update(self, state, action, reward, next_state, terminated, next_action, noise):
        config, self.losses = self.config, {}
        with torch.no_grad():
            limit = config.target_noise_clip
            noise = (config.target_noise * noise).clamp(-limit, limit)
            following = (self.targets["actor"](next_state).tanh() + noise).clamp(-1, 1)
            later = least(self.targets, next_state, following)
            later -= config.critic_penalty * ((following - next_action) ** 2).sum(dim=1)
            y = reward + config.discount * ~terminated * later
        for name in CRITICS:
            self.step(name, nn.functional.mse_loss(q(self.networks[name], state, action), y))
        if self.updates % config.actor_period == 0:
            chosen = self.networks["actor"](state).tanh()
            value = least(self.networks, state, chosen)
            penalty = config.actor_penalty * ((chosen - action) ** 2).sum(dim=1)
            self.step("actor", (penalty - value / value.abs().mean().detach()).mean())
            self.follow(config.target_rate)
        self.updates += 1


class CQL(Stepper):
    def __init__(self, networks, adam, config):
        super().__init__(networks, adam, followed=CRITICS)
        self.config = config
        self.logs = {name: torch.zeros((), requires_grad=True) for name in ("alpha", "multiplier")}
        self.scalar_optimizers = {k: torch.optim.Adam([v], **adam) for k, v in self.logs.items()}

    def draw(self, state, noise):
        mean, log_std = self.networks["actor"](state).chunk(2, dim=1)
        normal = distributions.Normal(mean, log_std.clamp(-20, 2).exp())
        x, tanh = normal.loc + normal.scale * noise, distributions.TanhTransform()
        return tanh(x), (normal.log_prob(x) - tanh.log_abs_det_jacobian(x, tanh(x))).sum(dim=1)

    def step_scalar(self, name, loss):
        self.scalar_optimizers[name].zero_grad()
        loss.backward()
        self.scalar_optimizers[name].step()

    def update(self, state, action, reward, next_state, terminated, noise, earned=None):
        config, self.losses = self.config, {}
        anywhere, here, there = noise[2:].chunk(3)
        with torch.no_grad():
            draws = there if config.best_next_action else noise[:1]
            later = [least(self.targets, next_state, self.draw(next_state, x)[0]) for x in draws]
            y = reward + config.discount * ~terminated * torch.stack(later).max(dim=0).values
            uniform = [2 * distributions.Normal(0, 1).cdf(x) - 1 for x in anywhere]
            own = [self.draw(state, x) for x in here] + [self.draw(next_state, x) for x in there]
            floor = earned
            if config.calibrate and earned is None:
                floor = self.networks["value"](state).squeeze(1)

        gaps = []
        for name in CRITICS:
            critic = self.networks[name]
            terms = [q(critic, state, a) - math.log(0.5 ** a.shape[1]) for a in uniform]
            for a, log_prob in own:
                value = q(critic, state, a)
                terms.append((torch.max(value, floor) if config.calibrate else value) - log_prob)
            taken = q(critic, state, action)
            gap = torch.stack(terms).logsumexp(dim=0) - taken
            gap = (gap if config.least_gap is None else gap.clamp(min=config.least_gap)).mean()
            gaps.append(gap.detach())
            if config.target_gap is not None:
                gap = self.logs["multiplier"].exp().detach() * (gap - config.target_gap)
            self.step(name, nn.functional.mse_loss(taken, y) + config.conservatism * gap)
        if config.target_gap is not None:
            excess = config.conservatism * (sum(gaps) / 2 - config.target_gap)
            self.step_scalar("multiplier", -self.logs["multiplier"].exp() * excess)
        if earned is not None:
            value = self.networks["value"](state).squeeze(1)
            self.step("value", nn.functional.mse_loss(value, earned))

        chosen, log_prob = self.draw(state, noise[1])
        alpha = self.logs["alpha"].exp().detach()
        self.step("actor", (alpha * log_prob - least(self.networks, state, chosen)).mean())
        self.step_scalar(
            "alpha", -self.logs["alpha"] * (log_prob.detach().mean() - action.shape[1])
        )
        self.follow(config.target_rate)
