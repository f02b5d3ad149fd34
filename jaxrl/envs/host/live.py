"""Gymnasium envs that step together on the host, behind one interface."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.alerts import Alerts
from jaxrl._helpers.trees import take
from jaxrl.envs.host import atari, conventions, games
from jaxrl.envs.host.callers import Caller
from jaxrl.envs.host.conventions import has_workers
from jaxrl.envs.host.faults import call_env, raised_by_env
from jaxrl.envs.host.infos import InfoReader
from jaxrl.envs.host.reader import MASK, Reader
from jaxrl.envs.host.teams import TeamReader, is_team
from jaxrl.envs.infos import SUCCESS
from jaxrl.types import PyTree, Spec, TimeStep


class Outcome(NamedTuple):
    """One step of every env. Each array has a leading env axis.

    Attributes:
        after: What the step led to. At an episode's end, this has the true last observation.
        shown: What to act on next.
        first: Where `shown` starts an episode.
        real: Where the step was a transition, and not just a reset. None if all were.
        returns: The returns that the envs report for the episodes that ended, and NaN elsewhere.
        info: What the envs' `InfoReader` read, if they have one.
    """

    after: TimeStep
    shown: TimeStep
    first: NDArray[np.bool_]
    real: NDArray[np.bool_] | None = None
    returns: Any = np.float32(np.nan)
    info: Any = None


class HostEnvs(abc.ABC):
    """Envs whose episodes follow one another.

    As a context manager it closes the envs that it owns. If an env has raised, it closes any.

    Attributes:
        has_ended: Whether `finish` has seen an episode end.
        info: What reads each step's `info`. By default none does.
        playing: How many play in each wave of episodes.
        may_play_in_turn: Whether they are copies that share one env's episodes out, though it has
            yet to show that an episode follows from its seed alone.
    """

    _reader: Any  # A Reader, or for PettingZoo's envs a TeamReader.

    def __init__(self, members: Sequence[Any], num_envs: int, owned: bool) -> None:
        self.members, self.num_envs, self._owned = members, num_envs, owned
        self.has_ended, self.may_play_in_turn, self._to_close = False, False, members
        self.playing = num_envs
        self.info: InfoReader | None = None
        self._begun: tuple[int, TimeStep] | None = None

    @property
    def spec(self) -> Spec:
        """If only a reset can tell the envs' masks and final spaces, this makes one."""
        if not self.is_settled:
            self.reset(None)
        return self._reader.spec

    @property
    def is_settled(self) -> bool:
        return self._reader.is_settled

    @property
    def alert(self) -> Alerts:
        return self._reader.alert

    @property
    def left_out(self) -> list[str]:
        return self._reader.left_out

    def follow(self, spec: Spec) -> None:
        """See `Reader.follow`."""
        self._reader.follow(spec)

    def insist_on_finite(self) -> None:
        """From now on an observation that is not finite is an error, unless it is terminal."""
        self._reader.insists_on_finite = True

    def begin(self, seed: int) -> TimeStep:
        """Resets the envs, unless the last `begin` did so with this seed."""
        if self._begun is None or self._begun[0] != seed:
            self._begun = seed, self.reset(seed)
        return self._begun[1]

    def returns_so_far(self) -> NDArray[np.float32]:
        """The returns that the envs would report if their episodes ended now, or NaN."""
        return np.full(self.num_envs, np.nan, np.float32)

    def apart(self) -> "HostEnvs":
        """These envs in a form that can step each alone, if there is one."""
        return self

    @functools.cached_property
    def origin(self) -> tuple[str, Any]:
        """The id of the envs and gymnasium's record of how they were made; or a class and None."""
        env = self.members[0]
        base = getattr(env, "unwrapped", env)
        if has_workers(base) and base.spec is None:
            (env := base.env_fns[0]()).close()
        elif hasattr(base, "env_fns") and not has_workers(base):
            env = base.envs[0]
        record = getattr(env, "spec", None)
        return name_of(env), record if hasattr(record, "id") else None

    @abc.abstractmethod
    def reset(self, seed: int | None, count: int | None = None) -> TimeStep:
        """Starts an episode in every env, or at least `count`. Env i gets the seed `seed + i`."""

    def announce(self, actions: NDArray[Any]) -> None:  # noqa: B027
        """Tells of the next `step`, so that any envs in other processes can begin on it."""

    @abc.abstractmethod
    def step(self, actions: NDArray[Any]) -> Outcome:
        """Steps every env."""

    @abc.abstractmethod
    def finish(self, actions: NDArray[Any], going: NDArray[np.bool_]) -> Outcome:
        """Steps the envs whose last episode is `going`. The others' rows mean nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._owned or raised_by_env(error):
            close_all(self._to_close, after_error=error is not None)


def name_of(env: Any) -> str:
    """The id of a live env, the name in PettingZoo's metadata, or else its class."""
    kind = type(env if is_team(env) else getattr(env, "unwrapped", env)).__name__
    if is_team(env) or isinstance(env, games.Layer):
        return str(getattr(env, "metadata", {}).get("name", kind))
    return str(getattr(getattr(env, "spec", None), "id", kind))


def close_all(envs: Sequence[Any], *, after_error: bool) -> None:
    """Closes every env. After an error, a failure to close must not hide that error."""
    try:
        with contextlib.ExitStack() as stack:
            for env in envs:
                if after_error and has_workers(env):  # A dead worker would never answer.
                    stack.callback(env.unwrapped.close, terminate=True)
                elif hasattr(env, "close"):
                    stack.callback(env.close)
    except Exception:
        if not after_error:
            raise


def reader_for(env: Any) -> Reader | TeamReader:
    """What reads one env."""
    if isinstance(env, games.Turns):
        return games.GameReader(env)
    return TeamReader(env) if is_team(env) else Reader(env)


class SingleEnvs(HostEnvs):
    """Plain envs, each of which is called by itself.

    Attributes:
        caller: What calls them.
        vector: The plain SyncVectorEnv that they are in, if any.
    """

    def __init__(self, envs: Sequence[Any], *, owned: bool, vector: Any = None) -> None:
        super().__init__(envs, len(envs), owned)
        self.caller, self.vector = Caller(envs), vector
        self._to_close = envs if vector is None else [vector]
        self._reader, *others = map(reader_for, envs)
        if other := next((r.spec for r in others if r.spec != self._reader.spec), None):
            raise ValueError(
                f"env made envs with different spaces: {self._reader.spec} and {other}"
            )

    def needs(self, info_keys: Sequence[str]) -> dict[str, Any]:
        """What a process that steps some of these must report, besides the plain results."""
        keys = *info_keys, SUCCESS, MASK, *conventions.REPORTS
        return {"keys": keys, "mask": MASK, **self._reader.needs}

    def hand_over(self, caller: Caller, kept: int, *, are_in_step: bool) -> None:
        """Closes all but the first envs, since this caller has others in their place."""
        self.caller, self._to_close = caller, self.members[:kept]
        self._begun = self._begun if are_in_step else None
        close_all(self.members[kept:], after_error=False)

    def reset(self, seed: int | None, count: int | None = None) -> TimeStep:
        count = min(count or self.num_envs, self.num_envs)
        shown = self._reset({i: None if seed is None else seed + i for i in range(count)})
        return _spread(shown, np.arange(self.num_envs) < count)

    def announce(self, actions: NDArray[Any]) -> None:
        if self.caller.is_shared:
            given = self._reader.actions(self.caller.envs, actions)
            self.caller.announce("step", dict(enumerate(given)))

    def step(self, actions: NDArray[Any]) -> Outcome:
        outcome = self._step(range(self.num_envs), self.caller.envs, actions)
        if not np.count_nonzero(ended := outcome.first):
            return outcome
        fresh = self._reset(dict.fromkeys(np.flatnonzero(ended).tolist()))
        return outcome._replace(shown=_where(ended, _spread(fresh, ended), outcome.after))

    def finish(self, actions: NDArray[Any], going: NDArray[np.bool_]) -> Outcome:
        places = np.flatnonzero(going).tolist()
        envs = [self.caller.envs[i] for i in places]
        outcome: Outcome = _spread(self._step(places, envs, actions[going]), going)
        return outcome

    def returns_so_far(self) -> NDArray[np.float32]:
        if not self._reader.takes_reports:
            return super().returns_so_far()
        return np.array(self.caller.each(conventions.return_so_far), np.float32)

    def _step(self, places: Sequence[int], envs: Sequence[Any], actions: NDArray[Any]) -> Outcome:
        given = dict(zip(places, self._reader.actions(envs, actions), strict=True))
        results = self.caller("step", given)
        self._reader.check_playable(after := self._reader.step(envs, results))
        ended, infos = after.terminated | after.truncated, list(map(self._reader.info, results))
        info = self.info and self.info.read(infos, ended, is_vector=False)
        if not np.count_nonzero(ended):
            return Outcome(after, after, ended, info=info)
        return Outcome(after, after, ended, None, self._reader.returns(infos, ended), info)

    def _reset(self, seeds: dict[int, int | None]) -> TimeStep:
        envs, results = [self.caller.envs[i] for i in seeds], self.caller("reset", seeds)
        self._reader.check_playable(shown := self._reader.reset(envs, results))
        return shown


class TeamEnvs(SingleEnvs):
    """PettingZoo's parallel envs."""

    def read_state(self, is_wanted: bool) -> None:
        """Says whether `state()` is called from the next reset on, which at first it is."""
        if is_wanted != self._reader.reads_state:
            self._reader.reads_state, self._begun = is_wanted, None

    def apart(self) -> HostEnvs:
        """Only training needs the global state."""
        self.read_state(False)
        return self

    @functools.cached_property
    def origin(self) -> tuple[str, Any]:
        return name_of(self.members[0]), None


class VectorEnvs(HostEnvs):
    """A gymnasium vector env, in any autoreset mode."""

    def __init__(self, env: Any, *, owned: bool) -> None:
        from gymnasium.vector import AsyncVectorEnv, AutoresetMode

        super().__init__([env], env.num_envs, owned)
        self._env, self._reader = env, Reader(env, env.num_envs)
        atari.check_unclipped(env)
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
        # It can reset some envs on request, which saves the step that only resets.
        obliges = type(env) is AsyncVectorEnv
        self._conclude: Callable[[TimeStep, NDArray[np.bool_], Any], Outcome]
        if mode is AutoresetMode.SAME_STEP:
            self._conclude = self._after_same_step
        elif mode is AutoresetMode.DISABLED or obliges:
            self._conclude = self._reset_ended
        else:
            self._conclude = self._after_next_step

    def reset(self, seed: int | None, count: int | None = None) -> TimeStep:
        self._reader.check_playable(shown := self._reset(seed=seed))
        self._ended = np.zeros(self.num_envs, bool)
        return shown

    def step(self, actions: NDArray[Any]) -> Outcome:
        return self._step(actions, None)

    def finish(self, actions: NDArray[Any], going: NDArray[np.bool_]) -> Outcome:
        return self._step(actions, going)

    def _step(self, actions: NDArray[Any], going: NDArray[np.bool_] | None) -> Outcome:
        result = call_env(self._env.step, self._reader.actions(self.members, actions))
        after = take(self._reader.step(self.members, [result]), 0)
        ended = after.terminated | after.truncated
        if going is not None and ended[going].all() and self._conclude == self._reset_ended:
            outcome = Outcome(after, after, ended)  # No step follows, so none needs a reset.
        else:
            outcome = self._conclude(after, ended, result[4])
        self._reader.check_playable(outcome.shown)
        if self.info:
            outcome = outcome._replace(info=self.info.read([result[4]], ended, is_vector=True))
        if not ended.any():
            return outcome
        return outcome._replace(returns=self._reader.returns([result[4]], ended))

    def _reset(self, **arguments: Any) -> TimeStep:
        result = call_env(self._env.reset, **arguments)
        shown: TimeStep = take(self._reader.reset(self.members, [result]), 0)
        return shown

    def _after_same_step(self, given: TimeStep, ended: NDArray[np.bool_], info: Any) -> Outcome:
        if not ended.any():
            return Outcome(given, given, ended)
        final, spaces = info["final_obs"], self.spec.observation
        if getattr(final, "dtype", None) == np.object_:
            rows = [final[i] if ended[i] else take(given.observation, i) for i in range(len(ended))]
        else:  # Some native vector envs give a whole batch.
            rows = [jax.tree.map(lambda _, x, i=i: x[i], spaces, final) for i in range(len(ended))]
        observation = self._reader.observations(rows)
        masks = self._reader.masks([info.get("final_info", {})], take(observation, None))
        last = given.replace(observation=observation, mask=take(masks, 0))
        no = np.zeros_like(ended)
        fresh = given.replace(reward=np.zeros_like(given.reward), terminated=no, truncated=no)
        return Outcome(_where(ended, last, given), _where(ended, fresh, given), ended)

    def _reset_ended(self, after: TimeStep, ended: NDArray[np.bool_], info: Any) -> Outcome:
        if not ended.any():
            return Outcome(after, after, ended)
        fresh = self._reset(options=_OnlyTheMask(reset_mask=ended.copy()))
        return Outcome(after, _where(ended, fresh, after), ended)

    def _after_next_step(self, after: TimeStep, ended: NDArray[np.bool_], info: Any) -> Outcome:
        reset, self._ended = self._ended, ended & ~self._ended
        shown = after.replace(reward=np.where(reset, np.float32(0), after.reward))
        return Outcome(after, shown, reset, ~reset)


class _OnlyTheMask(dict[str, Any]):
    """Options for a vector env alone. Its workers get None, as at any other reset, and not {}."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _spread(rows: PyTree, chosen: NDArray[np.bool_]) -> Any:
    """Puts some envs' rows in their places among all envs'. The others get a copy of one."""
    if chosen.all():
        return rows
    places = np.maximum(np.cumsum(chosen) - 1, 0)
    return jax.tree.map(lambda x: x[places] if x.ndim else x, rows)


def _where(chosen: NDArray[np.bool_], tree: PyTree, other: PyTree) -> PyTree:
    def pick(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        return np.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(pick, tree, other)
