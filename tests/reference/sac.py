"""SAC in plain PyTorch, with actions in [−1, 1]."""

import copy
import math

import torch
from torch import distributions


class SAC:
    def __init__(self, networks, adam, discount, tau, alpha, learn_alpha, target_entropy):
        """`networks` has an "actor", critics named "q…", and perhaps a "value"."""
        self.networks, self.discount, self.tau = networks, discount, tau
        self.critics = [name for name in networks if name.startswith("q")]
        followed = ["value"] if "value" in networks else self.critics
        self.targets = {name: copy.deepcopy(networks[name]) for name in followed}
        self.log_alpha = torch.tensor(math.log(alpha), requires_grad=learn_alpha)
        self.target_entropy = target_entropy
        self.parameters = {name: list(net.parameters()) for name, net in networks.items()}
        if learn_alpha:
            self.parameters["temperature"] = [self.log_alpha]
        self.optimizers = {name: torch.optim.Adam(p, **adam) for name, p in self.parameters.items()}

    @property
    def alpha(self):
        return self.log_alpha.detach().exp()

    def draw(self, state, noise):
        mean, log_std = self.networks["actor"](state).chunk(2, dim=1)
        normal, tanh = (
            distributions.Normal(mean, log_std.clamp(-20, 2).exp()),
            distributions.TanhTransform(),
        )
        x = normal.loc + normal.scale * noise
        return tanh(x), (normal.log_prob(x) - tanh.log_abs_det_jacobian(x, tanh(x))).sum(dim=1)

    def least_q(self, networks, state, action):
        values = [networks[name](torch.cat([state, action], dim=1)) for name in self.critics]
        return torch.cat(values, dim=1).min(dim=1).values

    def step(self, name, loss):
        self.losses[f"{name}_loss"] = loss.item()
        self.gradients[name] = torch.autograd.grad(loss, self.parameters[name])
        for parameter, gradient in zip(self.parameters[name], self.gradients[name], strict=True):
            parameter.grad = gradient
        self.optimizers[name].step()

    def update(self, state, action, reward, next_state, not_terminal, next_noise, noise):
        """Returns the losses, and leaves the raw gradients in `gradients`."""
        self.losses, self.gradients = {}, {}
        with torch.no_grad():
            if "value" in self.networks:
                next_value = self.targets["value"](next_state).squeeze(1)
            else:
                next_action, next_log_prob = self.draw(next_state, next_noise)
                next_value = self.least_q(self.targets, next_state, next_action)
                next_value = next_value - self.alpha * next_log_prob
            target = reward + self.discount * not_terminal * next_value
        for name in self.critics:
            q = self.networks[name](torch.cat([state, action], dim=1)).squeeze(1)
            self.step(name, torch.nn.functional.mse_loss(q, target))

        own_action, log_prob = self.draw(state, noise)
        q = self.least_q(self.networks, state, own_action)
        self.step("actor", (self.alpha * log_prob - q).mean())
        q, log_prob = q.detach(), log_prob.detach()
        if "temperature" in self.optimizers:
            self.step("temperature", -(self.log_alpha * (log_prob + self.target_entropy)).mean())
        if "value" in self.networks:
            value = self.networks["value"](state).squeeze(1)
            self.step("value", torch.nn.functional.mse_loss(value, q - self.alpha * log_prob))

        with torch.no_grad():
            for name, follower in self.targets.items():
                for old, new in zip(follower.parameters(), self.parameters[name], strict=True):
                    old.lerp_(new, self.tau)
        return self.losses
