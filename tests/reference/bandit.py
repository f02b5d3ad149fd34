"""The contextual bandit in PyTorch, with a loop over rows and items in place of any product."""

import torch
from torch.nn import functional


def tower(weights, x, depth=1.0):
    hidden = torch.relu(x @ weights["deep"]["0"]["kernel"] + weights["deep"]["0"]["bias"])
    linear = x @ weights["linear"]["kernel"] + weights["linear"]["bias"]
    return linear + depth * hidden @ weights["deep_head"]["kernel"]


class Bandit:
    """`weights` are dicts of tensors, by network. The reward is binary, and the cost is not."""

    def __init__(self, weights, leaves, config, items, trust, log, betas):
        self.weights, self.config, self.items, self.trust = weights, config, items, trust
        self.base, self.cost = torch.logit(log["reward"].mean()), log["cost"]
        options = {"lr": config.learning_rate, "weight_decay": config.weight_decay}
        each = {"reward": options, "metrics": options, "support": {"lr": 0.01, "weight_decay": 0}}
        self.optimizers = {
            name: torch.optim.AdamW(leaves(weights[name]), betas=betas, **own)
            for name, own in each.items()
        }

    def score(self, name, x, item):
        own = self.weights[name]
        depth = self.config.nonlinearity if name == "reward" else 1.0
        row = tower(own["rows"], x, depth)
        described = tower(own["items"], self.items[item], depth)
        return row[0] + row[1:] @ (described + self.trust[item] * own["own"][item]) / 32**0.5

    def update(self, rows):
        taken = list(zip(rows["x"], rows["item"], strict=True))
        clicks, costs = (
            torch.stack([self.score(name, *row) for row in taken]) for name in ("reward", "metrics")
        )
        count = len(self.items)
        logits = [self.score("support", x, item) for x, _ in taken for item in range(count)]
        had_chance = [
            float(item == logged or not certain)
            for (_, logged), certain in zip(taken, rows["certain"], strict=True)
            for item in range(count)
        ]
        entropy = functional.binary_cross_entropy_with_logits
        standard = (rows["cost"] - self.cost.mean()) / self.cost.std(correction=0)
        losses = {
            "reward": entropy(self.base + clicks, rows["reward"]),
            "metrics": functional.mse_loss(costs, standard),
            "support": entropy(2 + torch.stack(logits), torch.tensor(had_chance)),
        }
        for name, loss in losses.items():
            self.optimizers[name].zero_grad()
            loss.backward()
            self.optimizers[name].step()
        return {name: loss.item() for name, loss in losses.items()}
