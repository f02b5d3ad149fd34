"""Envs in the units that their owners would use. Each has a simple `rule` to be measured against.

They need only gymnasium, so that other libraries can train in them.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Plant(gymnasium.Env):
    """An episode of `length` steps, whose action sets one quantity between `low` and `high`.

    With `levels`, the action chooses among so many evenly spaced settings.
    """

    length: int
    low: float
    high: float

    def __init__(self, levels: int | None = None) -> None:
        self.levels, self.time = levels, 0
        self.start(np.random.default_rng(0))
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self.seen()),), np.float32)
        box = spaces.Box(self.low, self.high, (1,), np.float32)
        self.action_space = spaces.Discrete(levels) if levels else box

    def start(self, random: np.random.Generator) -> None:
        raise NotImplementedError

    def seen(self) -> list[float]:
        raise NotImplementedError

    def advance(self, setting: float, random: np.random.Generator) -> float:
        """Takes a step, and returns its reward."""
        raise NotImplementedError

    def wanted_setting(self, *seen: float) -> float:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        self.start(self.np_random)
        return np.array(self.seen(), np.float32), {}

    def step(self, action: Any) -> Any:
        setting = self._settings()[int(action)] if self.levels else action[0]
        reward = float(self.advance(float(setting), self.np_random))
        self.time += 1
        return np.array(self.seen(), np.float32), reward, False, self.time >= self.length, {}

    def rule(self, seen: np.ndarray) -> Any:
        setting = np.clip(self.wanted_setting(*seen), self.low, self.high)
        if self.levels:
            return int(np.abs(self._settings() - setting).argmin())
        return np.array([setting], np.float32)

    def _settings(self) -> np.ndarray:
        return np.linspace(self.low, self.high, self.levels or 2)


class Tank(Plant):
    """Heat a tank to a set point, in watts. Sensors give kelvin and pascal."""

    length, low, high = 50, 0, 300

    def start(self, random: np.random.Generator) -> None:
        self.kelvin, self.wanted, self.outside = random.uniform([310, 315, 285], [340, 335, 300])

    def seen(self) -> list[float]:
        return [self.kelvin, self.wanted, self.outside, 101_325 * self.kelvin / 300]

    def advance(self, setting: float, random: np.random.Generator) -> float:
        self.kelvin += 0.012 * setting - 0.05 * (self.kelvin - self.outside) + random.normal(0, 0.1)
        return -abs(self.kelvin - self.wanted) / 10

    def wanted_setting(self, *seen: float) -> float:
        kelvin, wanted, outside, _ = seen
        return (wanted - kelvin + 0.05 * (kelvin - outside)) / 0.012


class Inventory(Plant):
    """Order stock two days ahead of a weekly demand, for a profit in dollars."""

    length, low, high = 60, 0, 240

    def start(self, random: np.random.Generator) -> None:
        self.stock, self.coming = float(random.integers(50, 200)), [100.0, 100.0]

    def seen(self) -> list[float]:
        return [self.stock, *self.coming, self._demand()]

    def advance(self, setting: float, random: np.random.Generator) -> float:
        demand = random.poisson(self._demand())
        sold = min(demand, self.stock)
        profit = 50 * sold - 30 * setting - 2 * (self.stock - sold) - 10 * (demand - sold)
        self.stock = min(self.stock - sold + self.coming[0], 2000)
        self.coming = [self.coming[1], setting]
        return profit

    def wanted_setting(self, *seen: float) -> float:
        return 350 - sum(seen[:3])

    def _demand(self) -> float:
        return 100 + 30 * np.sin(2 * np.pi * self.time / 7)


class Battery(Plant):
    """Charge or discharge 2,000 kWh, in kW, against a daily price in euros per MWh."""

    length, low, high = 72, -500, 500

    def start(self, random: np.random.Generator) -> None:
        self.stored, self.shock = random.uniform(0, 2000), 0.0

    def seen(self) -> list[float]:
        return [self.stored, self._price(), self.time % 24]

    def advance(self, setting: float, random: np.random.Generator) -> float:
        bought = np.clip(setting, -self.stored, 2000 - self.stored)
        paid = self._price() * bought * (1.05 if bought > 0 else 0.95) / 1000
        self.stored += bought
        self.shock = 0.8 * self.shock + random.normal(0, 5)
        return -paid

    def wanted_setting(self, *seen: float) -> float:
        return 500 if seen[1] < 55 else -500 if seen[1] > 125 else 0

    def _price(self) -> float:
        return 90 - 45 * np.cos(2 * np.pi * (self.time - 4) / 24) + self.shock


class Seats(Plant):
    """Price a flight's 150 seats each day, in dollars. Late buyers will pay more."""

    length, low, high = 30, 100, 700

    def start(self, random: np.random.Generator) -> None:
        self.left, self.shoppers = 150, random.uniform(15, 40)

    def seen(self) -> list[float]:
        return [self.left, self.length - self.time, self.shoppers]

    def advance(self, setting: float, random: np.random.Generator) -> float:
        chance = 1 / (1 + np.exp((setting - 200 - 10 * self.time) / 40))
        sold = min(random.poisson(self.shoppers * chance), self.left)
        self.left -= sold
        return setting * sold

    def step(self, action: Any) -> Any:
        seen, reward, _, has_left, info = super().step(action)
        return seen, reward, has_left or not self.left, False, info

    def wanted_setting(self, *seen: float) -> float:
        """The price at which the seats that are left would sell evenly."""
        left, days, shoppers = seen
        chance = np.clip(left / max(days, 1) / shoppers, 0.01, 0.8)
        return 200 + 10 * (self.length - days) + 40 * np.log(1 / chance - 1)


class Reservoir(Plant):
    """Release water through turbines, in m³/s, and keep the level near 412 m. Pay is in euros."""

    length, low, high = 100, 0, 120

    def start(self, random: np.random.Generator) -> None:
        self.level, self.inflow = random.uniform(408, 416), random.uniform(30, 70)

    def seen(self) -> list[float]:
        return [self.level, 1.5e7 * (self.level - 380), self.inflow, self._price()]

    def advance(self, setting: float, random: np.random.Generator) -> float:
        released = setting if self.level > 400 else 0
        earned = 6 * released * self._price()
        self.level = min(self.level + (self.inflow - released) * 86_400 / 1.5e7, 424)
        self.inflow = max(50 + 0.95 * (self.inflow - 50) + random.normal(0, 5), 0)
        return earned - 1500 * (self.level - 412) ** 2

    def wanted_setting(self, *seen: float) -> float:
        level, _, inflow, price = seen
        return inflow + 30 * (level - 412) + 1.5 * (price - 71)

    def _price(self) -> float:
        return 80 if self.time % 7 < 5 else 50


class Servers(Plant):
    """Add or remove servers under a daily load in requests a second. Costs are in dollars."""

    length, low, high = 96, -4, 4

    def start(self, random: np.random.Generator) -> None:
        self.servers, self.phase = float(random.integers(15, 45)), random.uniform(0, 2 * np.pi)
        self.load = self.before = self._expected()

    def seen(self) -> list[float]:
        return [self.servers, self.load, self.before, self._latency()]

    def advance(self, setting: float, random: np.random.Generator) -> float:
        self.servers = float(np.clip(self.servers + setting, 1, 80))
        self.before, self.load = self.load, self._expected() * random.normal(1, 0.02)
        dropped = max(self.load - 400 * self.servers, 0)
        return -0.05 * self.servers - 2e-3 * self._latency() - 5e-4 * dropped

    def wanted_setting(self, *seen: float) -> float:
        return seen[1] / 400 / 0.85 - seen[0]

    def _expected(self) -> float:
        return 10_000 + 6000 * np.sin(self.phase + 2 * np.pi * self.time / 96)

    def _latency(self) -> float:
        """In milliseconds."""
        return 20 / max(1 - self.load / (400 * self.servers), 0.02)
