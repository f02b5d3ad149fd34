"""DQN on logged decisions, with its reward and value networks, in plain PyTorch."""

import copy

import torch
from torch.nn import functional as F


class LoggedDQN:
    """`networks` has `q`, and may have `reward` and `value`, and an `imitator`."""

    def __init__(self, networks, config, adam, boost=None):
        self.networks, self.config, self.boost = networks, config, boost
        self.targets = {n: copy.deepcopy(networks[n]) for n in ("q", "value") if n in networks}
        rates = dict.fromkeys(networks, config.learning_rate)
        rates["imitator"] = config.imitator_learning_rate
        self.optimizers = {
            name: torch.optim.Adam(network.parameters(), rates[name], **adam)
            for name, network in networks.items()
        }
        self.loss = {"mse": F.mse_loss, "huber": F.huber_loss}[config.loss]

    def step(self, name, loss):
        self.optimizers[name].zero_grad()
        loss.backward()
        self.optimizers[name].step()
        return loss.item()

    def update(self, batch):
        config, networks = self.config, self.networks
        batch = {name: torch.as_tensor(value) for name, value in batch.items()}
        state, later, action = batch["state"], batch["next_state"], batch["action"].long()
        rows, reward = torch.arange(len(state)), batch["reward"]
        if self.boost is not None:
            reward = reward + torch.tensor(self.boost)[action]
        steps = batch["time_diff"] if config.time_gaps else batch.get("step", 1)
        discount = config.discount**steps * batch["not_terminal"]
        barred, next_barred = (batch[f"possible{n}_actions_mask"] == 0 for n in ("", "_next"))

        with torch.no_grad():
            if "imitator" in networks:
                odds = networks["imitator"](later).softmax(1).masked_fill(next_barred, 0)
                next_barred |= odds < config.bcq_threshold * odds.amax(1, keepdim=True)
            chooser = networks["q"] if config.double else self.targets["q"]
            following = chooser(later).masked_fill(next_barred, -1e9).argmax(1)
            if config.sarsa:
                following = batch["next_action"].long()
            target = reward + discount * self.targets["q"](later)[rows, following]
        values = networks["q"](state)
        error = self.loss(values[rows, action], target)
        penalty = F.cross_entropy(values.masked_fill(barred, -1e9), action)
        losses = {"td_loss": error.item()}
        losses["loss"] = self.step("q", error + config.conservatism * penalty)

        if "reward" in networks:
            earned = torch.stack([reward, *(batch[name] for name in config.metrics)], 1)
            shape = (*earned.shape, -1)
            predicted = networks["reward"](state).reshape(shape)[rows, :, action]
            losses["reward_loss"] = self.step("reward", F.mse_loss(predicted, earned))
            with torch.no_grad():
                logits = networks["q"](later) / config.policy_temperature
                policy = logits.masked_fill(next_barred, -1e20).softmax(1)
                ahead = torch.einsum(
                    "rba,ra->rb", self.targets["value"](later).reshape(shape), policy
                )
            predicted = networks["value"](state).reshape(shape)[rows, :, action]
            loss = self.loss(predicted, earned + discount[:, None] * ahead)
            losses["value_loss"] = self.step("value", loss)
        if "imitator" in networks:
            logits = networks["imitator"](state).masked_fill(barred, -1e9)
            losses["imitator_loss"] = self.step("imitator", F.cross_entropy(logits, action))

        with torch.no_grad():
            for name, target in self.targets.items():
                for old, new in zip(target.parameters(), networks[name].parameters(), strict=True):
                    old.lerp_(new, config.target_rate)
        return losses
