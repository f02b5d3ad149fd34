"""Environments as pure functions. `jaxrl.types.Env` is the protocol."""

from jaxrl.envs.brax_adapter import from_brax
from jaxrl.envs.classic.acrobot import Acrobot
from jaxrl.envs.classic.bit_flipping import BitFlipping
from jaxrl.envs.classic.cartpole import CartPole, CartPoleNoVelocity
from jaxrl.envs.classic.cue import Cue
from jaxrl.envs.classic.mountain_car import MountainCar, MountainCarContinuous
from jaxrl.envs.classic.offloading import CongestedOffloading, Offloading
from jaxrl.envs.classic.pendulum import Pendulum
from jaxrl.envs.env_checker import check_env
from jaxrl.envs.gymnax_adapter import from_gymnax
from jaxrl.envs.host.env_sources import from_dm_env, spec_of
from jaxrl.envs.jaxmarl_adapter import from_jaxmarl
from jaxrl.envs.jumanji_adapter import from_jumanji
from jaxrl.envs.randomized import randomize
from jaxrl.envs.registry import make
from jaxrl.envs.reset_pool import pool_resets
from jaxrl.envs.simulator import Simulator
from jaxrl.envs.time_limit import TimeLimit

__all__ = [
    "Acrobot",
    "BitFlipping",
    "CartPole",
    "CartPoleNoVelocity",
    "CongestedOffloading",
    "Cue",
    "MountainCar",
    "MountainCarContinuous",
    "Offloading",
    "Pendulum",
    "Simulator",
    "TimeLimit",
    "check_env",
    "from_brax",
    "from_dm_env",
    "from_gymnax",
    "from_jaxmarl",
    "from_jumanji",
    "make",
    "pool_resets",
    "randomize",
    "spec_of",
]
