"""The evaluation that `train` makes after each iteration."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.envs import opening
from jaxrl.envs.hosted import HostEnvs
from jaxrl.envs.registry import resolve
from jaxrl.experiment import seeds
from jaxrl.loops import Evaluation, host_rollouts
from jaxrl.settings import as_arrays
from jaxrl.trees import stack, take
from jaxrl.types import Policy, Spec


class Scorer:
    """Plays each seed's policy, without exploration, in an env apart from those that it trains in.

    Args:
        policy: The algorithm's `policy`.
        env: A functional env, or open host envs.
        episodes: How many episodes each seed plays.
        max_steps: Where an episode is cut.
    """

    def __init__(
        self, policy: Callable[..., Policy], env: Any, episodes: int, max_steps: int
    ) -> None:
        self._policy, self.episodes, self.max_steps = policy, episodes, max_steps
        self._env = env if isinstance(env, HostEnvs) else as_arrays(env)

    def __call__(self, state: Any, numbers: Sequence[int], turns: Sequence[int]) -> Evaluation:
        """Returns NumPy arrays with a leading seed axis."""
        if not isinstance(self._env, HostEnvs):
            places = np.array(numbers, np.int32), np.array(turns, np.int32)
            return jax.device_get(
                seeds.score(self._policy, self._env, state, *places, self.episodes, self.max_steps)
            )
        results = []
        for i, (seed, turn) in enumerate(zip(numbers, turns, strict=True)):
            policy = self._policy(take(state, i), explore=False)
            key = seeds.evaluation_key(seed, turn, 0)
            results.append(
                host_rollouts.play(self._env, policy, key, self.episodes, self.max_steps)
            )
        return Evaluation(*stack(results))


def open_eval_env(
    source: Any, spec: Spec, in_use: Sequence[HostEnvs], closing: contextlib.ExitStack
) -> Any:
    """Returns the env to evaluate in, after checking that a policy for `spec` can act there."""
    env: Any
    if opening.is_hosted(source):
        env = closing.enter_context(opening.open_envs(source))
        members = [member for envs in (*in_use, env) for member in envs.members]
        opening.check_apart(members, "evaluation needs an eval_env that is not trained in")
    else:
        env = resolve(source)
    if _form(env.spec) != _form(spec):
        raise ValueError(f"eval_env has {env.spec}, but env has {spec}")
    return env


def _form(spec: Spec) -> Any:
    """A spec, less the bounds of its observations."""
    shapes = jax.tree.map(lambda s: (s.shape, s.dtype, getattr(s, "n", None)), spec.observation)
    return shapes, spec.action, spec.masked, spec.num_agents
