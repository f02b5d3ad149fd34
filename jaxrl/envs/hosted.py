"""Gymnasium envs that step together on the host, behind one interface."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.envs.reading import Reader, check_playable
from jaxrl.types import PyTree, Spec, TimeStep

RAISED_BY_ENV = "This was raised inside the env, which jaxrl has closed."


class Outcome(NamedTuple):
    """One step of every env. Each array has a leading env axis.

    Attributes:
        after: What the step led to. At an episode's end, this has the true last observation.
        shown: What to act on next.
        first: Where `shown` starts an episode.
        real: Where the step was a transition, and not just a reset. None if all were.
    """

    after: TimeStep
    shown: TimeStep
    first: NDArray[np.bool_]
    real: NDArray[np.bool_] | None = None


class HostEnvs(abc.ABC):
    """Envs whose episodes follow one another. Making one resets them, to learn their spec.

    As a context manager it closes the envs that it owns. If an env raises, all are closed.
    """

    _reader: Reader

    def __init__(self, members: Sequence[Any], num_envs: int, owned: bool) -> None:
        self.members, self.num_envs, self._open, self._owned = members, num_envs, True, owned

    @property
    def spec(self) -> Spec:
        return self._reader.spec

    @property
    def base(self) -> Any:
        """The first env without its wrappers, inside a synchronous vector env too."""
        base = getattr(self.members[0], "unwrapped", self.members[0])
        return base.envs[0].unwrapped if type(base).__name__ == "SyncVectorEnv" else base

    @property
    def registration(self) -> Any:
        """Gymnasium's record of how the envs were made, if they were made from an id."""
        specs = (getattr(env, "spec", None) for env in (self.members[0], self.base))
        return next((spec for spec in specs if hasattr(spec, "id")), None)

    @abc.abstractmethod
    def reset(self, seed: int | None) -> TimeStep:
        """Starts an episode in every env. Env i gets the seed `seed + i`."""

    @abc.abstractmethod
    def step(self, actions: NDArray[Any]) -> Outcome:
        """Steps every env."""

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            error.add_note(RAISED_BY_ENV)
            self._close(after_error=True)
            raise

    def _close(self, *, after_error: bool) -> None:
        if self._open:
            self._open = False
            close_all(self.members, after_error=after_error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._owned:
            self._close(after_error=kind is not None)


def close_all(envs: Sequence[Any], *, after_error: bool) -> None:
    """Closes every env. After an error, a failure to close must not hide that error."""
    with contextlib.suppress(*[Exception] * after_error), contextlib.ExitStack() as stack:
        for env in envs:
            # Workers that have died would never answer a polite request.
            if after_error and hasattr(base := getattr(env, "unwrapped", env), "processes"):
                stack.callback(base.close, terminate=True)
            elif hasattr(env, "close"):
                stack.callback(env.close)


class SingleEnvs(HostEnvs):
    """Plain envs, stepped one after another."""

    def __init__(self, envs: Sequence[Any], *, owned: bool) -> None:
        super().__init__(envs, len(envs), owned)
        self._reader, *others = map(Reader, envs)
        if other := next((r.spec for r in others if r.spec != self.spec), None):
            raise ValueError(f"env made envs with different spaces: {self.spec} and {other}")
        self.reset(None)

    def reset(self, seed: int | None) -> TimeStep:
        seeds = [None if seed is None else seed + i for i in range(self.num_envs)]
        return self._reset(dict(enumerate(seeds)))

    def step(self, actions: NDArray[Any]) -> Outcome:
        pairs = zip(self.members, self._reader.actions(actions), strict=True)
        after = self._reader.step([self._call(env.step, action) for env, action in pairs])
        check_playable(after)
        ended = after.terminated | after.truncated
        if not np.count_nonzero(ended):
            return Outcome(after, after, ended)
        fresh = self._reset(dict.fromkeys(np.flatnonzero(ended).tolist()))
        places = np.cumsum(ended) - 1
        return Outcome(after, _where(ended, row(fresh, places), after), ended)

    def _reset(self, seeds: dict[int, int | None]) -> TimeStep:
        results = [self._call(self.members[i].reset, seed=seed) for i, seed in seeds.items()]
        check_playable(shown := self._reader.reset(results))
        return shown


class VectorEnvs(HostEnvs):
    """A gymnasium vector env, in any autoreset mode."""

    def __init__(self, env: Any, *, owned: bool) -> None:
        from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

        super().__init__([env], env.num_envs, owned)
        self._env, self._reader = env, Reader(env, env.num_envs)
        # Gymnasium 1.3 shares `metadata` between vector envs, so the attribute is asked first.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        if mode is None:
            raise ValueError(
                "env does not say when it resets; set env.metadata['autoreset_mode'] to a "
                "gymnasium.vector.AutoresetMode"
            )
        mode = AutoresetMode(mode)
        if mode is AutoresetMode.NEXT_STEP and not getattr(env.unwrapped, "shared_memory", True):
            raise ValueError(
                "an AsyncVectorEnv with shared_memory=False can reset twice in the next-step "
                "autoreset mode; give it autoreset_mode='SameStep', or shared memory"
            )
        # These two can reset some envs on request, which saves the step that only resets.
        obliges = type(env) in (SyncVectorEnv, AsyncVectorEnv)
        self._conclude: Callable[[TimeStep, NDArray[np.bool_], Any], Outcome]
        if mode is AutoresetMode.SAME_STEP:
            self._conclude = self._after_same_step
        elif mode is AutoresetMode.DISABLED or obliges:
            self._conclude = self._reset_ended
        else:
            self._conclude = self._after_next_step
        self.reset(None)

    def reset(self, seed: int | None) -> TimeStep:
        shown = row(self._reader.reset([self._call(self._env.reset, seed=seed)]), 0)
        check_playable(shown)
        self._ended = np.zeros(self.num_envs, bool)
        return shown

    def step(self, actions: NDArray[Any]) -> Outcome:
        result = self._call(self._env.step, self._reader.actions(actions))
        after = row(self._reader.step([result]), 0)
        outcome = self._conclude(after, after.terminated | after.truncated, result[4])
        check_playable(outcome.shown)
        return outcome

    def _after_same_step(self, given: TimeStep, ended: NDArray[np.bool_], info: Any) -> Outcome:
        if not ended.any():
            return Outcome(given, given, ended)
        final, spaces = info["final_obs"], self.spec.observation
        if getattr(final, "dtype", None) == np.object_:
            rows = [final[i] if ended[i] else row(given.observation, i) for i in range(len(ended))]
        else:  # Some native vector envs give a whole batch.
            rows = [jax.tree.map(lambda _, x, i=i: x[i], spaces, final) for i in range(len(ended))]
        last = given.replace(
            observation=self._reader.observations(rows),
            mask=row(self._reader.masks([info.get("final_info", {})]), 0),
        )
        no = np.zeros_like(ended)
        fresh = given.replace(reward=np.zeros_like(given.reward), terminated=no, truncated=no)
        return Outcome(_where(ended, last, given), _where(ended, fresh, given), ended)

    def _reset_ended(self, after: TimeStep, ended: NDArray[np.bool_], info: Any) -> Outcome:
        if not ended.any():
            return Outcome(after, after, ended)
        result = self._call(self._env.reset, options={"reset_mask": ended.copy()})
        return Outcome(after, _where(ended, row(self._reader.reset([result]), 0), after), ended)

    def _after_next_step(self, after: TimeStep, ended: NDArray[np.bool_], info: Any) -> Outcome:
        reset, self._ended = self._ended, ended & ~self._ended
        shown = after.replace(reward=np.where(reset, np.float32(0), after.reward))
        return Outcome(after, shown, reset, ~reset)


def row(tree: PyTree, index: Any) -> PyTree:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Joins pytrees along a new leading axis."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def _where(chosen: NDArray[np.bool_], tree: PyTree, other: PyTree) -> PyTree:
    def pick(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        return np.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(pick, tree, other)
