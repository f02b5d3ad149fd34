"""PPO, TD3 and IQL in plain PyTorch, with continuous actions in [−1, 1]."""

import copy
import math

import torch
from torch import distributions


class Stepper:
    """Networks by name, each with its own Adam. It keeps the last losses and raw gradients."""

    def __init__(self, networks, adam, followed):
        self.networks, self.losses, self.gradients = networks, {}, {}
        self.targets = {name: copy.deepcopy(networks[name]) for name in followed}
        self.optimizers = {k: torch.optim.Adam(v.parameters(), **adam) for k, v in networks.items()}

    def step(self, name, loss):
        self.optimizers[name].zero_grad()
        loss.backward()
        self.losses[f"{name}_loss"] = loss.item()
        self.gradients[name] = {
            k: p.grad.clone() for k, p in self.networks[name].named_parameters()
        }
        self.optimizers[name].step()

    @torch.no_grad()
    def follow(self, rate):
        for name, target in self.targets.items():
            for old, new in zip(target.parameters(), self.networks[name].parameters(), strict=True):
                old.lerp_(new, rate)


def q(network, state, action):
    return network(torch.cat([state, action], dim=1)).squeeze(1)


class TD3(Stepper):
    def __init__(self, networks, adam, config, alpha):
        super().__init__(networks, adam, followed=networks)
        self.config, self.alpha, self.updates = config, alpha, 0

    def update(self, state, action, reward, next_state, terminated, noise):
        config, targets, self.losses = self.config, self.targets, {}
        with torch.no_grad():
            limit = config.target_noise_clip
            noise = (config.target_noise * noise).clamp(-limit, limit)
            following = (targets["actor"](next_state).tanh() + noise).clamp(-1, 1)
            later = torch.min(*(q(targets[name], next_state, following) for name in ("q1", "q2")))
            y = reward + config.discount * ~terminated * later
        for name in ("q1", "q2"):
            self.step(name, torch.nn.functional.mse_loss(q(self.networks[name], state, action), y))
        if self.updates % config.actor_period == 0:
            chosen = self.networks["actor"](state).tanh()
            value = q(self.networks["q1"], state, chosen)
            loss = -value.mean()
            if self.alpha:  # The paper's loss, over α.
                scale = self.alpha / value.abs().mean().detach()
                loss = (scale * loss + torch.nn.functional.mse_loss(chosen, action)) / self.alpha
            self.step("actor", loss)
            self.follow(config.target_rate)
        self.updates += 1


class Gaussian(torch.nn.Module):
    def __init__(self, network, size):
        super().__init__()
        self.network, self.log_std = network, torch.nn.Parameter(torch.zeros(size))


class IQL(Stepper):
    def __init__(self, networks, adam, config):
        super().__init__(networks, adam, followed=("q1", "q2"))
        self.config = config

    def update(self, state, action, reward, next_state, terminated):
        config, value, actor = self.config, self.networks["value"], self.networks["actor"]
        with torch.no_grad():
            y = reward + config.discount * ~terminated * value(next_state).squeeze(1)
            least = torch.min(*(q(target, state, action) for target in self.targets.values()))
        for name in ("q1", "q2"):
            self.step(name, torch.nn.functional.mse_loss(q(self.networks[name], state, action), y))
        gap = least - value(state).squeeze(1)
        sides = torch.where(gap > 0, config.expectile, 1 - config.expectile)
        self.step("value", (sides * gap**2).mean())

        advantage = least - value(state).squeeze(1).detach()
        weights = (config.inverse_temperature * advantage).exp().clamp(max=config.max_weight)
        policy = distributions.Normal(actor.network(state).tanh(), actor.log_std.clamp(-5, 2).exp())
        self.step("actor", -(weights * policy.log_prob(action).sum(dim=1)).mean())
        self.follow(config.target_rate)


class PPO(torch.nn.Module):
    """Its tensors have axes (step, env). With no `log_std`, actions are discrete and masked."""

    def __init__(self, actor, value, log_std, adam, config):
        super().__init__()
        self.actor, self.value, self.config = actor, value, config
        self.log_std = None if log_std is None else torch.nn.Parameter(log_std)
        self.optimizer = torch.optim.Adam(self.parameters(), **adam)

    def log_prob_and_entropy(self, state, action, mask):
        if self.log_std is None:
            policy = distributions.Categorical(logits=self.actor(state).where(mask, -math.inf))
            return policy.log_prob(action), policy.entropy()
        policy = distributions.Normal(self.actor(state), self.log_std.exp())
        z = (action - policy.mean) / policy.stddev
        tails = torch.special.log_ndtr(torch.where(action == 1, -z, z))
        entries = torch.where(action.abs() == 1, tails, policy.log_prob(action))
        return entries.sum(dim=-1), policy.entropy().sum(dim=-1)

    @torch.no_grad()
    def advantages(self, state, reward, next_state, terminated, truncated):
        config, found = self.config, torch.zeros_like(reward)
        for env in range(reward.shape[1]):
            total = 0
            for t in reversed(range(len(reward))):
                later = 0 if terminated[t, env] else self.value(next_state[t, env])
                total = 0 if terminated[t, env] or truncated[t, env] else total
                error = reward[t, env] + config.discount * later - self.value(state[t, env])
                found[t, env] = total = error + config.discount * config.gae_lambda * total
        return found, found + self.value(state).squeeze(2)

    def update(self, state, action, mask, log_prob, orders, **outcomes):
        """Returns the mean loss, and leaves the last clipped gradients in place."""
        config, losses = self.config, []
        columns = state, action, mask, log_prob, *self.advantages(state, **outcomes)
        for index in orders.reshape(config.epochs * config.minibatches, -1):
            state, action, mask, old, advantage, target = (x.flatten(0, 1)[index] for x in columns)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            new, entropy = self.log_prob_and_entropy(state, action, mask)
            ratio = (new - old).exp()
            clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
            error = torch.nn.functional.mse_loss(self.value(state).squeeze(1), target)
            loss = -torch.min(ratio * advantage, clipped * advantage).mean()
            loss = loss + config.value_weight * error - config.entropy_weight * entropy.mean()
            self.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.parameters(), config.max_grad_norm)
            self.optimizer.step()
            losses.append(loss.item())
        return sum(losses) / len(losses)
