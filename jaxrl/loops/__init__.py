"""Loops over envs, policies and algorithms. Those over functional envs are pure."""

from jaxrl.loops.offline import Offline
from jaxrl.loops.online import Online
from jaxrl.loops.opponents import against
from jaxrl.loops.rollouts import rollout

__all__ = ["Offline", "Online", "against", "rollout"]
