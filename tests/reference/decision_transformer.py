"""Decision Transformer and behaviour cloning in plain PyTorch, with their windows and rollouts."""

import dataclasses
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional


@dataclasses.dataclass
class Settings:
    obs_dim: int
    act_dim: int
    context: int = 20
    max_episode_steps: int = 1000
    return_scale: float = 1000.0
    embed_dim: int = 128
    layers: int = 3
    heads: int = 1
    dropout: float = 0.1
    learning_rate: float = 1e-4
    weight_decay: float = 1e-4
    warmup_steps: int = 10_000
    clip_norm: float | None = 0.25
    batch_size: int = 64
    discrete: bool = False
    all_heads: bool = False

    @classmethod
    def of(cls, config):
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{"clip_norm": None} | {k: v for k, v in config.items() if k in names})


class Dataset:
    """Episodes as dicts of `observations`, `actions` and `rewards`."""

    def __init__(self, episodes, settings):
        self.episodes, self.settings = episodes, settings
        observations = np.concatenate([e["observations"] for e in episodes], dtype=np.float64)
        self.mean, self.std = observations.mean(axis=0), observations.std(axis=0) + 1e-6
        self.lengths = np.array([len(e["rewards"]) for e in episodes])
        self.returns = [np.cumsum(e["rewards"][::-1], dtype=np.float64)[::-1] for e in episodes]

    def sample(self, rng):
        odds = self.lengths / self.lengths.sum()
        chosen = rng.choice(len(odds), self.settings.batch_size, p=odds)
        return self.windows(chosen, rng.integers(self.lengths[chosen]))

    def windows(self, chosen, starts):
        s, shape = self.settings, (len(chosen), self.settings.context)
        observations, following = np.zeros((2, *shape, s.obs_dim))
        actions = np.zeros(shape, int) if s.discrete else np.full((*shape, s.act_dim), -10.0)
        returns, rewards = np.zeros((2, *shape))
        timesteps, mask = np.zeros(shape, int), np.zeros(shape, bool)
        for row, (index, start) in enumerate(zip(chosen, starts, strict=True)):
            episode, stop = self.episodes[index], min(start + s.context, self.lengths[index])
            place = row, slice(s.context - (stop - start), None)
            observations[place] = episode["observations"][start:stop]
            actions[place] = episode["actions"][start:stop]
            returns[place] = self.returns[index][start:stop]
            timesteps[place] = np.minimum(np.arange(start, stop), s.max_episode_steps - 1)
            mask[place] = True
            if s.all_heads:
                following[place] = episode["next_observations"][start:stop]
                rewards[place] = episode["rewards"][start:stop]
        batch = {
            "observations": (observations - self.mean) / self.std,
            "actions": actions,
            "returns_to_go": returns / s.return_scale,
            "timesteps": timesteps,
            "mask": mask,
            "next_observations": (following - self.mean) / self.std,
            "next_returns": (returns - rewards) / s.return_scale,
        }
        return {name: tensor(value) for name, value in batch.items()}


def tensor(array):
    array = np.asarray(array)
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)


class Projection(nn.Module):
    """GPT-2's linear layer, whose weight is (in, out)."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])


class Block(nn.Module):
    def __init__(self, s):
        super().__init__()
        width, self.heads = s.embed_dim, s.heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": Projection(width, 3 * width), "c_proj": Projection(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": Projection(width, 4 * width), "c_proj": Projection(4 * width, width)}
        )
        self.drops = nn.ModuleList(nn.Dropout(s.dropout) for _ in range(3))

    def forward(self, x, penalty):
        parts = self.attn.c_attn(self.ln_1(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(2, 3) / math.sqrt(key.shape[3]) + penalty
        mixed = (self.drops[0](scores.softmax(3)) @ value).transpose(1, 2).flatten(2)
        x = x + self.drops[1](self.attn.c_proj(mixed))
        return x + self.drops[2](self.mlp.c_proj(self.mlp.c_fc(self.ln_2(x)).relu()))


class DecisionTransformer(nn.Module):
    def __init__(self, s):
        super().__init__()
        self.settings, width = s, s.embed_dim
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(1, width),  # Unused, but in the original's state_dict.
                "h": nn.ModuleList(Block(s) for _ in range(s.layers)),
                "ln_f": nn.LayerNorm(width),
            }
        )
        self.embed_timestep = nn.Embedding(s.max_episode_steps, width)
        self.embed_return, self.embed_state = nn.Linear(1, width), nn.Linear(s.obs_dim, width)
        self.embed_action = (nn.Embedding if s.discrete else nn.Linear)(s.act_dim, width)
        self.embed_ln, self.drop = nn.LayerNorm(width), nn.Dropout(s.dropout)
        self.predict_state, self.predict_return = nn.Linear(width, s.obs_dim), nn.Linear(width, 1)
        squash = nn.Identity() if s.discrete else nn.Tanh()
        self.predict_action = nn.Sequential(nn.Linear(width, s.act_dim), squash)

    def forward(self, batch):
        """The predicted actions, next observations and next returns."""
        kinds = [
            self.embed_return(batch["returns_to_go"][..., None]),
            self.embed_state(batch["observations"]),
            self.embed_action(batch["actions"]),
        ]
        x = torch.stack(kinds, dim=2) + self.embed_timestep(batch["timesteps"])[:, :, None]
        x = self.drop(self.embed_ln(x.flatten(1, 2)))
        seen = batch["mask"].repeat_interleave(3, dim=1)[:, None, None]
        penalty = -1e4 * ~(seen & torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril())
        for block in self.transformer.h:
            x = block(x, penalty)
        x = self.transformer.ln_f(x)
        after = x[:, 2::3]
        return (
            self.predict_action(x[:, 1::3]),
            self.predict_state(after),
            self.predict_return(after)[..., 0],
        )

    def loss(self, batch):
        mask = batch["mask"]
        actions, observations, returns = (x[mask] for x in self(batch))
        loss = action_loss(self.settings, actions, batch["actions"][mask])
        if self.settings.all_heads:
            loss = loss + functional.mse_loss(observations, batch["next_observations"][mask])
            loss = loss + functional.mse_loss(returns, batch["next_returns"][mask])
        return loss

    def last_prediction(self, batch):
        return self(batch)[0][0, -1]


class BehaviourCloning(nn.Module):
    def __init__(self, s):
        super().__init__()
        self.settings, layers, width = s, [], s.context * s.obs_dim
        for _ in range(s.layers):
            layers += [nn.Linear(width, s.embed_dim), nn.ReLU(), nn.Dropout(s.dropout)]
            width = s.embed_dim
        squash = nn.Identity() if s.discrete else nn.Tanh()
        self.model = nn.Sequential(*layers, nn.Linear(width, s.act_dim), squash)

    def forward(self, batch):
        return self.model(batch["observations"].flatten(1))

    def loss(self, batch):
        return action_loss(self.settings, self(batch), batch["actions"][:, -1])

    def last_prediction(self, batch):
        return self(batch)[0]


def action_loss(settings, predicted, actions):
    loss = functional.cross_entropy if settings.discrete else functional.mse_loss
    return loss(predicted, actions)


class Trainer:
    def __init__(self, model):
        self.model, s = model, model.settings
        self.optimizer = torch.optim.AdamW(
            model.parameters(), s.learning_rate, weight_decay=s.weight_decay
        )
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda n: min((n + 1) / s.warmup_steps, 1)
        )

    def update(self, batch):
        self.optimizer.zero_grad()
        loss = self.model.train().loss(batch)
        loss.backward()
        if self.model.settings.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.model.settings.clip_norm)
        self.optimizer.step()
        self.schedule.step()
        return loss.item()


class Agent:
    """Plays one episode: `act` on each observation, and then `earn` its reward."""

    def __init__(self, model, mean, std, target_return, delayed=False):
        self.model, self.mean, self.std, self.delayed = model.eval(), mean, std, delayed
        s = model.settings
        self.left, self.time = target_return / s.return_scale, 0
        self.window = {
            "observations": tensor(np.tile(-mean / std, (1, s.context, 1))),
            "actions": torch.zeros(1, s.context, dtype=int)
            if s.discrete
            else torch.zeros(1, s.context, s.act_dim),
            "returns_to_go": torch.zeros(1, s.context),
            "timesteps": torch.zeros(1, s.context, dtype=int),
            "mask": torch.zeros(1, s.context, dtype=bool),
        }

    @torch.no_grad()
    def act(self, observation):
        s = self.model.settings
        newest = {
            "observations": tensor((observation - self.mean) / self.std),
            "actions": 0,
            "returns_to_go": float(self.left),
            "timesteps": min(self.time, s.max_episode_steps - 1),
            "mask": True,
        }
        for name, value in newest.items():
            self.window[name] = self.window[name].roll(-1, dims=1)
            self.window[name][0, -1] = value
        predicted = self.model.last_prediction(self.window)
        self.window["actions"][0, -1] = action = predicted.argmax() if s.discrete else predicted
        self.time += 1
        return action.cpu().numpy()

    def earn(self, reward):
        if not self.delayed:
            self.left -= reward / self.model.settings.return_scale
