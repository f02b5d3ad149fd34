"""DILO and ReCOIL in plain PyTorch, with actions in [−1, 1].

Batches are dicts of tensors, with `masks` for 1 − terminated. Metrics come back as tensors.
"""

import copy

import torch
from torch import nn

from tests.reference.dqn import mlp


class Twins(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.q1, self.q2 = mlp(*sizes, 1), mlp(*sizes, 1)

    def forward(self, first, second):
        x = torch.cat([first, second], dim=1)
        return torch.cat([self.q1(x), self.q2(x)], dim=1).T


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def follow(target, network, rate):
    torch._foreach_lerp_(list(target.parameters()), list(network.parameters()), rate)


def both(offline, expert, key):
    return torch.cat([offline[key], expert[key]])


class DILO:
    """`settings` has the names of the golden recording's config."""

    def __init__(self, settings, optimizer=torch.optim.Adam):
        self.settings = s = settings
        self.value = Twins(2 * s["obs_dim"], *s["hidden"])
        self.target = copy.deepcopy(self.value)
        self.policy = mlp(s["obs_dim"], *s["hidden"], s["act_dim"])
        self.value_optimizer = optimizer(self.value.parameters(), lr=s["value_learning_rate"])
        self.policy_optimizer = optimizer(self.policy.parameters(), lr=s["policy_learning_rate"])
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            self.policy_optimizer, s["schedule_steps"]
        )

    def divergence(self, on_offline, on_expert):
        def conjugate(y):
            w = torch.relu(y / 2 + 1)
            return y * w - (w - 1) ** 2

        lam, beta = self.settings["lam"], self.settings["beta"]
        offline = (conjugate(on_offline) - on_offline).mean()
        return lam * (beta * conjugate(on_expert).mean() + (1 - beta) * offline)

    def residuals(self, batch):
        now = batch["observations"], batch["next_observations"]
        later = batch["next_observations"], batch["next_next_observations"]
        with torch.no_grad():
            target_now, target_later = self.target(*now).amin(0), self.target(*later).amin(0)
        g, v = self.settings["discount"] * batch["masks"], self.value(*now)
        return g * target_later - v, g * self.value(*later) - target_now, v

    def update(self, offline, expert):
        s, parameters = self.settings, list(self.value.parameters())
        forward, backward, v = self.residuals(offline)
        expert_forward, expert_backward, expert_v = self.residuals(expert)
        losses = (
            self.divergence(forward, expert_forward),
            s["eta"] * self.divergence(backward, expert_backward),
            (1 - s["lam"]) * v.mean(),
        )
        g_f, g_b, g_0 = (
            nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters, retain_graph=True))
            for loss in losses
        )
        step = g_f + g_b - g_f @ g_b / (g_f @ g_f).clamp(min=1e-10) * g_f + g_0
        for p, part in zip(parameters, step.split([p.numel() for p in parameters]), strict=True):
            p.grad = part.view_as(p)
        self.value_optimizer.step()

        with torch.no_grad():
            least = self.value(offline["observations"], offline["next_observations"]).amin(0)
            weight = torch.exp(s["temperature"] * least).clamp(max=100)
        errors = offline["actions"] - torch.tanh(self.policy(offline["observations"]))
        policy_loss = (weight * errors.square().sum(dim=1)).mean()
        descend(self.policy_optimizer, policy_loss)
        self.schedule.step()
        follow(self.target, self.value, s["target_rate"])

        marked, v = offline["is_expert"].bool(), v.detach()
        return {
            "v_loss": ((losses[0] + losses[1]) / 2 + losses[2]).detach(),
            "policy_loss": policy_loss.detach(),
            "expert_v_val": expert_v.detach().mean(),
            "replay_v_val": v.mean(),
            "unseen_expert_v_val": v[:, marked].mean(),
            "unseen_replay_v_val": v[:, ~marked].mean(),
            "unseen_expert_pol_weight": weight[marked].mean(),
            "unseen_replay_pol_weight": weight[~marked].mean(),
        }


class ReCOIL:
    """Its networks start as PyTorch's do: tests load their weights."""

    def __init__(self, settings, optimizer=torch.optim.Adam):
        self.settings = s = settings
        self.critic = Twins(s["obs_dim"] + s["act_dim"], *s["hidden"])
        self.target = copy.deepcopy(self.critic)
        self.value = mlp(s["obs_dim"], *s["hidden"], 1)
        self.policy = mlp(s["obs_dim"], *s["hidden"], s["act_dim"])
        self.log_std = nn.Parameter(torch.zeros(s["act_dim"]))
        self.critic_optimizer = optimizer(self.critic.parameters(), lr=s["value_learning_rate"])
        self.value_optimizer = optimizer(self.value.parameters(), lr=s["value_learning_rate"])
        self.policy_optimizer = optimizer(
            [*self.policy.parameters(), self.log_std], lr=s["policy_learning_rate"]
        )
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            self.policy_optimizer, s["schedule_steps"]
        )

    def update(self, offline, expert):
        s, rows = self.settings, len(offline["actions"])
        seen, done = both(offline, expert, "observations"), both(offline, expert, "actions")
        with torch.no_grad():
            target_q = self.target(seen, done).amin(0)
            expert_v = self.value(expert["observations"])[:, 0]

        v = torch.cat([self.value(offline["observations"])[:, 0], expert_v])
        z = ((target_q - v) / s["tau"]).clamp(max=7)
        m, z = z.detach().max().clamp(min=-1), z[:rows]
        value_loss = (torch.exp(z - m) - (z + 1) * torch.exp(-m)).mean()
        descend(self.value_optimizer, value_loss)

        with torch.no_grad():
            advantage = target_q - self.value(seen)[:, 0]
            weight = torch.exp(s["alpha"] * advantage).clamp(max=100)
            later = self.value(offline["next_observations"])[:, 0]
        normal = torch.distributions.Normal(
            torch.tanh(self.policy(offline["observations"])),
            self.log_std.clamp(-5, 2).exp(),
            validate_args=False,
        )
        actor_loss = -(weight[:rows] * normal.log_prob(offline["actions"]).sum(dim=1)).mean()
        descend(self.policy_optimizer, actor_loss)
        self.schedule.step()

        most, masks = 2 / (1 - s["discount"]), offline["masks"]
        y = -2 + s["discount"] * (masks * later - (1 - masks) * most)
        q = self.critic(seen, done)
        errors = (q[:, :rows] - y).square().mean(dim=1) + (q[:, rows:] - most).square().mean(dim=1)
        critic_loss = errors.sum() / 2
        descend(self.critic_optimizer, critic_loss)
        follow(self.target, self.critic, s["target_rate"])

        marked, v, q = offline["is_expert"].bool(), v.detach(), q.detach()
        return {
            "value_loss": value_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "critic_loss": critic_loss.detach(),
            "v": v.mean(),
            "q1": q[0].mean(),
            "q2": q[1].mean(),
            "adv": advantage.mean(),
            "clipped_adv": weight.mean(),
            "unseen_v_expert": v[:rows][marked].mean(),
            "unseen_v_suboptimal": v[:rows][~marked].mean(),
            "unseen_q_expert": q[0, :rows][marked].mean(),
            "unseen_q_suboptimal": q[0, :rows][~marked].mean(),
        }
