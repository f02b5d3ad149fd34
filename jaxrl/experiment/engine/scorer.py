"""The evaluation that `train` makes after each iteration."""

import contextlib
import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.builds import Builds
from jaxrl._helpers.checks import check_number
from jaxrl._helpers.trees import stack, take
from jaxrl.envs import infos
from jaxrl.envs.host import copies, env_sources
from jaxrl.envs.host.infos import InfoReader
from jaxrl.envs.host.live import HostEnvs, SingleEnvs
from jaxrl.envs.registry import current
from jaxrl.experiment.engine import compiled, quick_start
from jaxrl.experiment.engine.devices import Layout
from jaxrl.experiment.engine.workers.trial import on_trial
from jaxrl.experiment.history import entries
from jaxrl.experiment.history.history import Row
from jaxrl.loops import opponents
from jaxrl.loops.evaluation import Evaluation, on_host
from jaxrl.settings import as_arrays
from jaxrl.types import Policy, Spec

Evaluator = Callable[[Any, jax.Array], Any]


class Scorer:
    """Plays each member's policy, without exploration, in an env that it does not train in.

    Args:
        policy: The algorithm's `policy`.
        env: A functional env, or open host envs.
        episodes: How many episodes each member plays.
        max_steps: Where an episode is cut.
        target_returns: If any, the policy is asked for each of them, on the same episodes.
        info_keys: The entries of `info` to report.
        layout: Where the members play, in a functional env.
        start_cheaply: Whether the first evaluations there may be played by cheap code.
        env_numbers: Each member's values of some of that env's numbers, if they differ.
    """

    def __init__(
        self,
        policy: Callable[..., Policy],
        env: Any,
        episodes: int,
        max_steps: int,
        target_returns: Sequence[float],
        info_keys: tuple[str, ...],
        layout: Layout,
        start_cheaply: bool,
        env_numbers: dict[str, Any] | None,
    ) -> None:
        self._env_numbers = env_numbers and layout.place(env_numbers)
        self._layout, self._start_cheaply = layout, start_cheaply
        self._builds = Builds(compiled.score, 0)
        self._policy, self.episodes, self.max_steps = policy, episodes, max_steps
        self._env = env if isinstance(env, HostEnvs) else as_arrays(env)
        if isinstance(env, HostEnvs):
            env.info = InfoReader(info_keys, are_scalars=True)
            self.reported_keys = (*info_keys, infos.SUCCESS)
        else:
            self.reported_keys = infos.reported_keys(env, info_keys)
        self.agents = env.spec._earners
        self.is_game = opponents.has_opponent(env.members[0] if isinstance(env, HostEnvs) else env)
        self.target_returns, self._info_keys = target_returns, info_keys
        targets = np.array(target_returns, np.float32)
        self._options: Any = {"target_return": targets} if target_returns else {}

    def compile(self, iteration: int, state: Any) -> None:
        """Starts to compile for states like this one, so that training need not wait for it."""
        if isinstance(self._env, HostEnvs):
            return
        zeros = [0] * self._layout.count
        arguments = self._arguments(state, zeros, zeros)
        if self._start_cheaply:
            devices = self._layout.mesh.size if self._layout.mesh else 1
            traced = compiled.score.optimized.trace(*arguments)
            self._builds = Builds(compiled.score, quick_start.evaluations(traced.jaxpr, devices))
        self._builds.start(iteration, *arguments)

    def __call__(
        self,
        iteration: int,
        state: Any,
        numbers: Sequence[int],
        turns: Sequence[int],
        wanted: Sequence[bool],
    ) -> list[Evaluation | None]:
        """Each wanted member's arrays, with axes for targets (one, if none) and episodes."""
        if not isinstance(self._env, HostEnvs):
            arguments = self._arguments(state, numbers, turns)
            found = self._layout.fetch(self._builds(iteration, *arguments))
            return [take(found, i) if wanted[i] else None for i in range(len(numbers))]

        def play(i: int) -> Evaluation:
            own, key, played = take(state, i), compiled.evaluation_key(numbers[i], turns[i], 0), []
            for target in range(len(self.target_returns) or 1):
                policy = self._policy(own, explore=False, **take(self._options, target))
                played.append(on_host(self._env, policy, key, self.episodes, self.max_steps))
            stacked: Evaluation = stack(played)
            return stacked

        return [play(i) if wanted[i] else None for i in range(len(numbers))]

    def _arguments(self, state: Any, numbers: Sequence[int], turns: Sequence[int]) -> Any:
        mesh, limits = self._layout.mesh, (self.episodes, self.max_steps, self._info_keys)
        inputs = state, np.array(numbers, np.int32), np.array(turns, np.int32)
        inputs = inputs if mesh is None else self._layout.place(inputs)
        return mesh, self._policy, self._env, *inputs, self._options, *limits, self._env_numbers


def add_evaluators(row: Row, evaluators: Mapping[str, Evaluator], state: Any, turn: int) -> None:
    """Calls a user's evaluators on one member's state, and adds what they return to its row."""
    for name, evaluator in evaluators.items():
        # The key goes by name, so that adding an evaluator changes no other's draws.
        key = compiled.evaluation_key(row["seed"], turn, np.uint32(zlib.crc32(name.encode())))
        result = evaluator(state, key)
        for entry, value in (result if isinstance(result, Mapping) else {name: result}).items():
            is_numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
            if not is_numeric or np.ndim(value):
                raise TypeError(
                    f"evaluators[{name!r}] must return a number or a dict of numbers, "
                    f"but its {entry!r} is {value!r}"
                )
            if f"evaluation/{entry}" in row:
                raise ValueError(f"evaluators[{name!r}] returns {entry!r}, a name that is taken")
            row[f"evaluation/{entry}"] = entries.number(value)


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


def as_copies(envs: HostEnvs) -> None:
    """Marks envs that were made only to play one env's episodes sooner."""
    is_single = isinstance(envs, SingleEnvs) and envs.vector is None
    if is_single and envs.num_envs > 1 and not copies.is_standard(envs.members[0]):
        envs.may_play_in_turn = True


def open_eval_env(
    source: Any,
    spec: Spec,
    in_use: Sequence[HostEnvs],
    count: int,
    seat: Callable[[Any], Any],
    closing: contextlib.ExitStack,
) -> Any:
    """Returns the env to evaluate in, after checking that a policy for `spec` can act there.

    `count` is how many copies of a single gymnasium env share the episodes out. `seat` gives a
    game its opponent.
    """
    env: Any
    if env_sources.is_hosted(source):
        env = closing.enter_context(
            env_sources.open_envs(source, None, spec, lambda _: count, seat)
        )
        if count > 1:
            as_copies(on_trial(env))
        members = [member for envs in (*in_use, env) for member in envs.members]
        env_sources.check_apart(members, "evaluation needs an eval_env that is not trained in")
    else:
        env = seat(current(source))
    if (env.spec._form, env.spec.masked) != (spec._form, spec.masked):
        raise ValueError(f"eval_env has {env.spec}, but env has {spec}")
    return env
