"""Tiny gymnasium envs whose every value is known."""

import functools

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper


class Counter(gymnasium.Env):
    """Shows (episode, step) in an array that it reuses, and earns the step's number.

    An episode ends after `length` steps: by termination if `terminates`, and otherwise by
    truncation. A seeded reset starts episode 0. With `masked`, action `step % 3` is illegal.
    """

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)

    def __init__(self, length=3, terminates=False, action_space=None, masked=False, fails_at=None):
        self.length, self.terminates, self.masked = length, terminates, masked
        self.action_space = action_space or spaces.Discrete(3)
        self.fails_at, self.place = fails_at, np.zeros(2)
        self.actions, self.seeds, self.closed = [], [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds += [] if seed is None else [seed]
        self.place[:] = (self.place[0] + 1 if seed is None else 0), 0
        return self.show(), self.info()

    def step(self, action):
        if len(self.actions) == self.fails_at:
            raise ZeroDivisionError("the simulator broke")
        self.actions.append(action)
        self.place[1] += 1
        ended = self.place[1] == self.length
        flags = ended and self.terminates, ended and not self.terminates
        return self.show(), self.place[1], *map(bool, flags), self.info()

    def show(self):
        return self.place

    def info(self):
        mask = {"action_mask": (np.arange(3) != self.place[1] % 3).astype(np.int8)}
        return {"place": self.place} | (mask if self.masked else {})

    def close(self):
        self.closed += 1


class Nested(Counter):
    """The counter in a dict, beside every other kind of observation. Its arrays are fresh."""

    observation_space = spaces.Dict(
        [
            ("place", Counter.observation_space),
            ("image", spaces.Box(0, 255, (4, 3, 1), np.uint8)),
            ("pair", spaces.Tuple([spaces.Discrete(9, start=-1), spaces.MultiBinary(2)])),
        ]
    )

    def show(self):
        step = int(self.place[1])
        return {
            "place": self.place.copy(),
            "image": np.full((4, 3, 1), 250 + step, np.uint8),
            "pair": (step - 1, np.int8([step % 2, 1])),
        }

    def info(self):
        return {key: value for key, value in super().info().items() if key != "place"}


class ShortOrLong(gymnasium.Env):
    """Lasts 1 or 100 steps, at even odds, with reward 1 for each."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice([1, 100])
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, 1.0, bool(self.left == 0), False, {}


def vector(kind, mode, makers):
    """A "sync" or "async" vector env; or a "wrapped" one, which may not reset in part."""
    if kind == "async":  # JAX's threads make a fork unsafe.
        return AsyncVectorEnv(makers, autoreset_mode=mode, context="spawn")
    env = SyncVectorEnv(makers, autoreset_mode=mode)
    return VectorWrapper(env) if kind == "wrapped" else env


def counters(kind, mode, cls=Nested, **options):
    """Envs of length 2, which terminates, and 3, which is truncated."""
    makers = [functools.partial(cls, n, terminates=n == 2, **options) for n in (2, 3)]
    return vector(kind, mode, makers)


VECTOR_KINDS = [
    (kind, mode)
    for kind in ("sync", "async", "wrapped")
    for mode in ("NextStep", "SameStep", "Disabled")
]


class Days(gymnasium.Env):
    """Moves to the next of six days at each reset. Day d lasts d + 1 steps, and earns d."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.day, self.calls = -1, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = (self.day + 1) % 6
        self.left = self.day + 1
        self.calls.append("reset")
        return float(self.day), {}

    def step(self, action):
        self.left -= 1
        self.calls.append("step")
        return [self.day], self.day * (self.left == 0), self.left == 0, False, {}


class Codes(gymnasium.Env):
    """A grid of codes from 0 to 10, declared as MiniGrid's is. Odd first codes forbid action 0."""

    action_space = spaces.Discrete(3)

    def __init__(self, dtype=np.uint8, high=255):
        self.observation_space, self.illegal = spaces.Box(0, high, (2, 2), dtype), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        self.illegal += not self.action_masks()[action]
        self.time += 1
        reward = float(action == self.grid[1, 1] % 3)
        return self.show(), reward, False, self.time == 5, {}

    def show(self):
        self.grid = self.np_random.integers(0, 11, (2, 2))
        return self.grid.astype(self.observation_space.dtype)

    def action_masks(self):
        return [self.grid[0, 0] % 2 == 0, True, True]
