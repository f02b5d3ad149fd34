"""Unbiased evaluation of a policy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers.checks import check_size, key_or_default
from jaxrl._helpers.limits import check_count
from jaxrl.envs import infos
from jaxrl.envs.host import conventions, env_sources
from jaxrl.envs.host.infos import InfoReader
from jaxrl.envs.host.live import HostEnvs
from jaxrl.envs.registry import current
from jaxrl.envs.versus import ILLEGAL_MOVE
from jaxrl.loops import opponents, rollouts
from jaxrl.loops.host import batched_actor
from jaxrl.loops.opponents import Opponent
from jaxrl.loops.policies import for_env
from jaxrl.types import Env, Policy, PyTree

# The steps between looks at whether any episode goes on. An accelerator has to stop for each look.
_CHUNK = 10
# By default no more episodes than this run at once, so that memory does not grow with their number.
_ENVS = 2**14


class Evaluation(struct.PyTreeNode):
    """The outcome of each episode.

    Attributes:
        returns: Undiscounted sums of rewards. A team's is the mean of its agents'.
        lengths: Steps taken.
        terminated: Whether the episode reached a real end, rather than a time limit.
        info: The last step's value of each of `info_keys`, and of `is_success` if the env gives it.
        agent_returns: Each agent's returns by its name, if agents have rewards of their own.
        is_game: Whether the episodes are games against an opponent.
    """

    returns: jax.Array | np.ndarray
    lengths: jax.Array | np.ndarray
    terminated: jax.Array | np.ndarray
    info: dict[str, Any] = struct.field(default_factory=dict)
    agent_returns: dict[str, Any] = struct.field(default_factory=dict)
    is_game: bool = struct.field(pytree_node=False, default=False)

    @property
    def wins(self) -> Any:
        """The share of the games with a return above 0."""
        return self._share(self.returns > 0)

    @property
    def draws(self) -> Any:
        """That with a return of 0."""
        return self._share(self.returns == 0)

    @property
    def losses(self) -> Any:
        """That with a return below 0."""
        return self._share(self.returns < 0)

    def _share(self, episodes: Any) -> Any:
        if not self.is_game:
            raise AttributeError("only a two-player game has wins, draws and losses")
        return episodes.mean(axis=-1) + 0 * self.returns.sum(axis=-1)  # A NaN return shows.

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, a summary in place of the arrays."""
        returns, ended = np.asarray(self.returns), np.count_nonzero(self.terminated)
        printer.text(
            f"Evaluation of {returns.size:,} episodes: return {returns.mean():.1f} ± "
            f"{returns.std():.1f}, length {np.mean(self.lengths):.1f}, {ended:,} terminated"
        )
        if self.is_game:
            printer.text(f"; {outcomes_text(*map(np.mean, (self.wins, self.draws, self.losses)))}")


def outcomes_text(wins: Any, draws: Any, losses: Any) -> str:
    """Three shares of some games, in words."""
    return f"{wins:.0%} wins, {draws:.0%} draws, {losses:.0%} losses"


def evaluate(
    env: Any,
    policy: Policy | Callable[[PyTree], Any],
    *,
    episodes: int = 100,
    key: jax.Array | None = None,
    num_envs: int | None = None,
    max_steps: int = 100_000,
    info_keys: Sequence[str] = (),
    opponent: Opponent | None = None,
) -> Evaluation:
    """Runs whole episodes of a policy. In a functional env it is pure: jit or vmap it freely.

    Each episode has a key of its own and is run to its end, so short ones are not favoured.

    Args:
        env: A functional env; a gymnasium env, vector env or factory; or an id.
        policy: A Policy, or a function from an observation to an action.
        episodes: How many episodes to run.
        key: The source of all randomness; by default `jax.random.key(0)`.
        num_envs: How many episodes run at once: by default up to 16,384 in a functional env,
            and otherwise one, or as many as a vector env has.
        max_steps: Where an episode is cut, so that an env with no time limit cannot hang.
        info_keys: Numbers in a gymnasium env's `info`, or in a functional env's extras, to report.
        opponent: In a two-player game, "random" (the default), a Policy or a function. The policy
            moves first in half of the episodes.
    """
    check_count("episodes", episodes)
    check_size("max_steps", max_steps)
    if num_envs is not None:
        check_count("num_envs", num_envs)
    key, info_keys = key_or_default(key), infos.checked_keys(info_keys)
    env, seat = env_sources.for_policy(env, policy), opponents.facing(opponent)
    if env_sources.is_hosted(env):
        with env_sources.open_envs(env, num_envs, wrap=seat) as envs:
            conventions.check_wrappers(envs.members[0], is_trained_in=False)
            envs.info = InfoReader(info_keys, are_scalars=True)
            played = on_host(envs, policy, key, episodes, max_steps)
        given = {n: x for n, x in played.info.items() if n in info_keys or not np.isnan(x).all()}
        return played.replace(info=given)
    env = seat(current(env))
    policy = for_env(policy, env.spec)
    num_envs = min(num_envs or _ENVS, episodes)
    played = _evaluate(env, policy, key, max_steps, episodes, num_envs, info_keys)
    is_known = played.is_game and not isinstance(played.returns, jax.core.Tracer)
    if is_known and (spoiled := np.isnan(played.returns).sum()):
        raise ValueError(f"{spoiled} of {episodes} games have a return of NaN. {ILLEGAL_MOVE}")
    return played


def on_host(
    envs: HostEnvs, policy: Any, key: jax.Array, episodes: int, max_steps: int
) -> Evaluation:
    """`evaluate`, in envs that are open."""
    played = Evaluation(*batched_actor.play(envs, policy, key, episodes, max_steps))
    return played.replace(is_game=opponents.has_opponent(envs.members[0]))


@functools.partial(jax.jit, static_argnames=("episodes", "num_envs", "info_keys"))
def _evaluate(
    env: Env,
    policy: Policy,
    key: jax.Array,
    max_steps: jax.Array,
    episodes: int,
    num_envs: int,
    info_keys: tuple[str, ...],
) -> Evaluation:
    names, spec = infos.reported_keys(env, info_keys), env.spec

    def goes_on(episode: rollouts.Episode) -> jax.Array:
        return ~episode.ended & (episode.length < max_steps)

    def play(index: jax.Array) -> Evaluation:
        first, steps_key = rollouts.start_numbered(env, policy, key, index)

        def step(now: Any, _: None) -> tuple[Any, None]:
            after, row = rollouts.step_numbered(env, policy, steps_key, now[0])
            info = {name: row.extras[name].astype(jnp.float32) for name in names}
            choose = functools.partial(jnp.where, goes_on(now[0]))
            return jax.tree.map(choose, (after, info), now), None

        last, info = jax.lax.while_loop(
            lambda now: goes_on(now[0]),
            lambda now: jax.lax.scan(step, now, length=_CHUNK)[0],
            (first, dict.fromkeys(names, jnp.float32(jnp.nan))),
        )
        total, of_agents = spec._team_reward(last.total_reward), spec._by_agent(last.total_reward)
        outcome = total, last.length, last.timestep.terminated, info, of_agents
        return Evaluation(*outcome, is_game=opponents.has_opponent(env))

    return jax.lax.map(play, jnp.arange(episodes), batch_size=num_envs)
