"""Pure loops over envs, policies and algorithms."""

from jaxrl.loops.actor import Actor
from jaxrl.loops.evaluation import Evaluation, evaluate
from jaxrl.loops.online import Online
from jaxrl.loops.rollouts import rollout

__all__ = ["Actor", "Evaluation", "Online", "evaluate", "rollout"]
