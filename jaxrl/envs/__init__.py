"""Environments as pure functions. `jaxrl.types.Env` is the protocol."""

from jaxrl.envs.acrobot import Acrobot
from jaxrl.envs.cartpole import CartPole
from jaxrl.envs.checking import check_env
from jaxrl.envs.gymnax_adapter import from_gymnax
from jaxrl.envs.mountain_car import MountainCar, MountainCarContinuous
from jaxrl.envs.offloading import Offloading
from jaxrl.envs.opening import spec_of
from jaxrl.envs.pendulum import Pendulum
from jaxrl.envs.registry import make
from jaxrl.envs.time_limit import TimeLimit

__all__ = [
    "Acrobot",
    "CartPole",
    "MountainCar",
    "MountainCarContinuous",
    "Offloading",
    "Pendulum",
    "TimeLimit",
    "check_env",
    "from_gymnax",
    "make",
    "spec_of",
]
