"""Loops over envs, policies and algorithms. Those over functional envs are pure."""

from jaxrl.loops.actor import Actor
from jaxrl.loops.collecting import collect
from jaxrl.loops.episodes import async_run_episode, run_episode
from jaxrl.loops.evaluation import Evaluation, evaluate
from jaxrl.loops.offline import Offline
from jaxrl.loops.online import Online
from jaxrl.loops.rollouts import rollout

__all__ = [
    "Actor",
    "Evaluation",
    "Offline",
    "Online",
    "async_run_episode",
    "collect",
    "evaluate",
    "rollout",
    "run_episode",
]
