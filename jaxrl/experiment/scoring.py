"""The evaluation that `train` makes after each iteration."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.envs import opening
from jaxrl.envs.hosted import HostEnvs
from jaxrl.envs.registry import resolve
from jaxrl.experiment import seeds
from jaxrl.experiment.devices import Layout
from jaxrl.loops import host_rollouts
from jaxrl.loops.evaluation import Evaluation
from jaxrl.settings import as_arrays, check_number
from jaxrl.trees import stack, take
from jaxrl.types import Policy, Spec


class Scorer:
    """Plays each member's policy, without exploration, in an env that it does not train in.

    Args:
        policy: The algorithm's `policy`.
        env: A functional env, or open host envs.
        episodes: How many episodes each member plays.
        max_steps: Where an episode is cut.
        target_returns: If any, the policy is asked for each of them, on the same episodes.
        layout: Where the members play, in a functional env.
    """

    def __init__(
        self,
        policy: Callable[..., Policy],
        env: Any,
        episodes: int,
        max_steps: int,
        target_returns: Sequence[float],
        layout: Layout,
    ) -> None:
        self._layout = layout
        self._policy, self.episodes, self.max_steps = policy, episodes, max_steps
        self._env = env if isinstance(env, HostEnvs) else as_arrays(env)
        self.target_returns = target_returns
        targets = np.array(target_returns, np.float32)
        self._options: Any = {"target_return": targets} if target_returns else {}

    def __call__(
        self, state: Any, numbers: Sequence[int], turns: Sequence[int], wanted: Sequence[bool]
    ) -> list[Evaluation | None]:
        """Each wanted member's arrays, with axes for targets (one, if none) and episodes."""
        limits, layout = (self.episodes, self.max_steps), self._layout
        if not isinstance(self._env, HostEnvs):
            inputs = state, np.array(numbers, np.int32), np.array(turns, np.int32)
            inputs = inputs if layout.mesh is None else layout.place(inputs)
            found = layout.fetch(
                seeds.score(layout.mesh, self._policy, self._env, *inputs, self._options, *limits)
            )
            return [take(found, i) if wanted[i] else None for i in range(len(numbers))]

        def play(i: int) -> Evaluation:
            own, key, played = take(state, i), seeds.evaluation_key(numbers[i], turns[i], 0), []
            for target in range(len(self.target_returns) or 1):
                policy = self._policy(own, explore=False, **take(self._options, target))
                played.append(host_rollouts.play(self._env, policy, key, *limits))
            return Evaluation(*stack(played))

        return [play(i) if wanted[i] else None for i in range(len(numbers))]


def check_target_returns(policy: Callable[..., Policy], targets: Any) -> tuple[float, ...]:
    """Checks an argument named `target_returns`, for an algorithm with this `policy`."""
    if isinstance(targets, str) or np.ndim(targets) != 1:
        raise TypeError(f"target_returns must be a list of numbers, got {targets!r}")
    for target in targets:
        check_number("each of target_returns", target)
    given = tuple(float(str(target)) for target in targets)  # A float32 keeps its short form.
    if len(set(given)) < len(given):
        raise ValueError(f"target_returns has a number twice: {list(given)}")
    try:
        inspect.signature(policy).bind_partial(**{"target_return": 0} if given else {})
    except TypeError:
        raise TypeError(
            "target_returns needs an algorithm whose policy takes `target_return`, such as "
            "decision_transformer"
        ) from None
    return given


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
