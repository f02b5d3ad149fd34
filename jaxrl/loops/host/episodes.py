"""Running one episode at a time from the host, with hooks."""

import contextlib
import copy
import inspect
import zlib
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size, key_or_default
from jaxrl._helpers.trees import take
from jaxrl.data import Step, Trajectory
from jaxrl.envs import env_calls, versus
from jaxrl.envs.host import env_sources, games
from jaxrl.envs.host.live import close_all, reader_for
from jaxrl.envs.host.window import Window
from jaxrl.envs.registry import current
from jaxrl.loops.host.batched_actor import BatchedActor, env_seed
from jaxrl.loops.host.versus import HostVersus
from jaxrl.loops.opponents import Opponent, facing
from jaxrl.settings import as_arrays
from jaxrl.types import Policy, PyTree, Spec, TimeStep

# An episode is a generator that yields what the env's methods return, and is sent the same thing
# back, once awaited if need be. So one body serves both runners.
_Episode = Generator[Any, Any, Trajectory]


def run_episode(
    env: Any,
    policy: Policy | Callable[[PyTree], Any],
    *,
    mdp_id: int | str = 0,
    key: jax.Array | None = None,
    max_steps: int | None = None,
    fill_info: bool = False,
    post_step: Callable[[Step], Any] | None = None,
    post_episode: Callable[[Trajectory], Any] | None = None,
    render: bool | Callable[[Any], Any] = False,
    opponent: Opponent | None = None,
) -> Trajectory:
    """Runs one episode, and returns its steps.

    Args:
        env: A functional env, a gymnasium env, a function that makes one, or an id.
        policy: A Policy, or any Python function from an observation to an action.
        mdp_id: The episode's id, which each step carries.
        key: With `mdp_id`, the source of all randomness, the env's seed included; by default
            `jax.random.key(0)`. Change either for another episode.
        max_steps: The most steps to take. The step that reaches it is marked as truncated.
        fill_info: Whether each step keeps the env's `info`, or a functional env's extras.
        post_step: Called with each step, before it joins the trajectory.
        post_episode: Called once with the trajectory.
        render: True to watch in a window, or a function to call with each frame.
        opponent: As for `evaluate`. The policy moves first if `mdp_id` is even, and the steps are
            its own moves.
    """
    episode = _episode(
        env, policy, mdp_id, key, max_steps, fill_info, post_step, post_episode, render, opponent
    )
    with contextlib.closing(episode):
        result = next(episode)
        while not isinstance(result, Trajectory):
            if inspect.isawaitable(result):
                if inspect.iscoroutine(result):
                    result.close()  # Or Python would warn that it was never awaited.
                raise TypeError("env has a coroutine for a method; use jaxrl.async_run_episode")
            result = _resume(episode, result)
    return result


async def async_run_episode(
    env: Any,
    policy: Policy | Callable[[PyTree], Any],
    *,
    mdp_id: int | str = 0,
    key: jax.Array | None = None,
    max_steps: int | None = None,
    fill_info: bool = False,
    post_step: Callable[[Step], Any] | None = None,
    post_episode: Callable[[Trajectory], Any] | None = None,
    render: bool | Callable[[Any], Any] = False,
    opponent: Opponent | None = None,
) -> Trajectory:
    """`run_episode` as a coroutine: it awaits those of an env's methods that need it.

    The policy and the hooks stay synchronous.
    """
    async with contextlib.AsyncExitStack() as stack:
        if callable(env) and env_sources.is_hosted(env) and not env_sources.is_instance(env):
            env = env_sources.build(env)  # Made here, because its `close` may need awaiting too.
            if hasattr(env, "close"):
                stack.push_async_callback(lambda: _awaited(env.close()))
        episode = _episode(
            env,
            policy,
            mdp_id,
            key,
            max_steps,
            fill_info,
            post_step,
            post_episode,
            render,
            opponent,
        )
        stack.callback(episode.close)
        result = next(episode)
        while not isinstance(result, Trajectory):
            result = _resume(episode, await _awaited(result))
    return result


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _resume(episode: _Episode, answer: Any) -> Any:
    try:
        return episode.send(answer)
    except StopIteration as end:
        return end.value


def _episode(
    source: Any,
    policy: Any,
    mdp_id: int | str,
    key: jax.Array | None,
    max_steps: int | None,
    fill_info: bool,
    post_step: Callable[[Step], Any] | None,
    post_episode: Callable[[Trajectory], Any] | None,
    render: bool | Callable[[Any], Any],
    opponent: Opponent | None,
) -> _Episode:
    if max_steps is not None:
        check_size("max_steps", max_steps)
    for name, hook in (("post_step", post_step), ("post_episode", post_episode)):
        if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
            raise TypeError(f"{name} must be a plain function, got {hook!r}")
    if not (isinstance(render, bool) or callable(render)):
        raise TypeError(f"render must be True, False or a function of a frame, got {render!r}")
    env_key, policy_key = _keys(key_or_default(key), *(words := _words(mdp_id)))
    seat = facing(opponent)

    with contextlib.ExitStack() as stack:
        env: _Gymnasium | _Functional
        if env_sources.is_hosted(source):
            live = opened(env_sources.for_policy(source, policy), draws=bool(render))
            env = _Gymnasium(seat(games.adapted(stack.enter_context(live))), words[1])
        else:
            env = _Functional(versus.for_episode(seat(current(source)), words[1]))
        show = stack.enter_context(Window(env.fps)).show if render is True else render
        if show:
            env.show_each_move(show)

        shown = env.read_reset((yield env.reset(env_key)))
        actor, trajectory = BatchedActor(env.spec, policy, policy_key), Trajectory()
        if show:
            show(env.render())
        while not (shown.terminated or shown.truncated):
            t, before = len(trajectory), shown
            batched = jax.tree.map(lambda x: x[None], before)
            action, log_prob, _ = take(actor(batched, np.array([t == 0]), 0, t), 0)
            shown, info = env.read_step((yield env.step(action)))
            shown = shown.replace(truncated=shown.truncated | (t + 1 == max_steps))
            step = Step(
                mdp_id=mdp_id,
                sequence_number=t,
                observation=before.observation,
                action=action,
                reward=float(env.spec._team_reward(shown.reward)),
                next_observation=shown.observation,
                terminated=bool(shown.terminated),
                truncated=bool(shown.truncated),
                log_prob=log_prob,
                mask=before.mask,
                next_mask=shown.mask,
                info=_snapshot(info) if fill_info else None,
            )
            if show:
                show(env.render())
            if post_step:
                post_step(step)
            trajectory.append(step)
    if post_episode:
        post_episode(trajectory)
    return trajectory


@contextlib.contextmanager
def opened(source: Any, *, draws: bool) -> Generator[Any, None, None]:
    """Gives one live gymnasium env, and closes it afterwards if it was made here."""
    env = env_sources.build(source, **{"render_mode": "rgb_array"} if draws else {})
    finished = False
    try:
        if env_sources.is_vector(env):
            raise TypeError("env must be one env, and not a vector env")
        if draws and getattr(env, "render_mode", "") is None:
            raise ValueError("env has no render_mode; make it with render_mode='rgb_array'")
        yield env
        finished = True
    finally:
        close_all([] if env is source else [env], after_error=not finished)


def frame_rate(env: Any) -> float:
    """How many frames a second suit a live env of either kind."""
    if hasattr(env, "metadata"):
        return float(env.metadata.get("render_fps") or 30)
    return float(getattr(env, "render_fps", 30))


class _Gymnasium:
    def __init__(self, env: Any, number: Any) -> None:
        self._env, self._reader, self.fps = env, reader_for(env), frame_rate(env)
        if isinstance(env, HostVersus):
            env.starts = bool(number % 2 == 0)

    def show_each_move(self, show: Callable[[Any], Any]) -> None:
        """In a game, shows the board before each of the opponent's replies too."""
        if isinstance(self._env, HostVersus):
            self._env.after_move = lambda: show(self.render())

    @property
    def spec(self) -> Spec:
        return self._reader.spec

    def reset(self, key: jax.Array) -> Any:
        return self._env.reset(seed=env_seed(key))

    def step(self, action: Any) -> Any:
        return self._env.step(self._reader.actions([self._env], action[None])[0])

    def read_reset(self, result: Any) -> TimeStep:
        self._reader.check_playable(shown := self._reader.reset([self._env], [result]))
        return take(shown, 0)

    def read_step(self, result: Any) -> tuple[TimeStep, Any]:
        self._reader.check_playable(shown := self._reader.step([self._env], [result]))
        return take(shown, 0), result[4]

    def render(self) -> Any:
        # An env in the "human" mode has drawn itself already.
        return None if getattr(self._env, "render_mode", "") == "human" else self._env.render()


class _Functional:
    def __init__(self, env: Any) -> None:
        self._env = as_arrays(env)
        self.spec, self.fps = self._env.spec, frame_rate(self._env)
        self._show_move: Any = None

    def show_each_move(self, show: Callable[[Any], Any]) -> None:
        """In a game, shows the board between the policy's move and the opponent's replies too."""
        self._show_move = show if isinstance(self._env, versus.Versus) else None

    def reset(self, key: jax.Array) -> TimeStep:
        self._key, self._state, shown = _reset(self._env, key)
        return shown

    def step(self, action: Any) -> TimeStep:
        if self._show_move and not self._state.is_over:
            moved = _own_move(self._env, self._key, self._state, action)
            if not moved.is_over and moved.shown.player != moved.player:
                self._show_move(self._env.render(moved))
        self._key, self._state, shown = _step(self._env, self._key, self._state, action)
        return shown

    def read_reset(self, result: TimeStep) -> TimeStep:
        return self.read_step(result)[0]

    def read_step(self, result: TimeStep) -> tuple[TimeStep, Any]:
        shown = jax.tree.map(np.array, result)
        info = {} if shown.extras is None else shown.extras
        info = info if isinstance(info, dict) else {"extras": info}
        return shown.replace(extras=None), info

    def render(self) -> Any:
        return env_calls.render(self._env, self._state)


@jax.jit
def _reset(env: Any, key: jax.Array) -> tuple[jax.Array, PyTree, TimeStep]:
    key, reset_key = draws.split(key)
    return key, *env_calls.reset(env, reset_key)


@jax.jit
def _step(env: Any, key: jax.Array, state: PyTree, action: Any) -> tuple[jax.Array, PyTree, Any]:
    key, step_key = draws.split(key)
    return key, *env_calls.step(env, step_key, state, action)


@jax.jit
def _own_move(env: versus.Versus, key: jax.Array, state: Any, action: Any) -> versus.Position:
    """The first part of `_step`, with the same key."""
    return env.move(draws.split(draws.split(key)[1])[0], state, action)


def _words(mdp_id: Any) -> tuple[np.uint32, np.uint32]:
    """An episode's id as two words to fold into a key."""
    if isinstance(mdp_id, str):
        return np.uint32(zlib.crc32(mdp_id.encode())), np.uint32(zlib.adler32(mdp_id.encode()))
    if not isinstance(mdp_id, int | np.integer):
        raise TypeError(f"mdp_id must be an integer or a string, got {mdp_id!r}")
    high, low = divmod(int(mdp_id) % 2**64, 2**32)
    return np.uint32(high), np.uint32(low)


@jax.jit
def _keys(key: jax.Array, high: Any, low: Any) -> tuple[jax.Array, ...]:
    return tuple(draws.split(draws.fold_in(draws.fold_in(key, high), low)))


def _snapshot(info: Any) -> Any:
    """Copies the dicts, lists and arrays in an `info`, which an env may change at its next step."""
    if isinstance(info, dict):
        return {key: _snapshot(value) for key, value in info.items()}
    return copy.copy(info) if isinstance(info, list | np.ndarray) else info
