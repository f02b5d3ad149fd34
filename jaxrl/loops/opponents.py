"""From a game and an argument named `opponent` to an env for one player."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from jaxrl.envs import registry
from jaxrl.envs.host import games
from jaxrl.envs.versus import Versus
from jaxrl.envs.wrappers import layers
from jaxrl.loops.host.versus import HostVersus
from jaxrl.loops.policies import RandomPolicy, for_env
from jaxrl.types import Env, Policy, PyTree, Spec

Opponent = Literal["random"] | Policy | Callable[[PyTree], Any]


def against(env: Env | str, opponent: Opponent = "random") -> Env:
    """Returns a functional env for one player, in which an opponent plays the other side.

    A step is a move and the opponent's replies. A coin decides who starts each game.

    Args:
        env: A functional game for two, or its id.
        opponent: "random", a Policy, or a JAX function from an observation to an action.
    """
    opposed: Env = facing(opponent)(registry.resolve(env))
    return opposed


def facing(opponent: Opponent | None, name: str = "opponent") -> Callable[[Any], Any]:
    """What gives a game its opponent, by default a random one, and leaves other envs as they are.

    It takes a functional env, or a live one. `name` is the argument's.
    """
    check(name, opponent)
    player = functools.partial(as_player, name, "random" if opponent is None else opponent)

    def seat(env: Any) -> Any:
        if isinstance(env, games.Turns):
            return HostVersus(env, player)
        if registry.has_spec(env) and env.spec.two_player:
            return Versus(env, for_env(player(env.spec), env.spec))
        if opponent is not None:
            raise ValueError(
                f"{name} needs a game in which two players take turns, such as "
                "'pgx/connect_four' or one of PettingZoo's turn-based envs"
            )
        return env

    return seat


def check(name: str, opponent: Any) -> None:
    """Checks an argument that may be an Opponent, or None."""
    is_random = isinstance(opponent, str) and opponent == "random"
    if not (opponent is None or is_random or isinstance(opponent, Policy) or callable(opponent)):
        raise TypeError(
            f'{name} must be "random", a jaxrl.Policy such as run.policy(), or a function from an '
            f"observation to an action; got {opponent!r}"
        )


def as_player(name: str, opponent: Opponent, spec: Spec) -> Any:
    """A Policy or a function, after checking that it can play in these spaces."""
    if isinstance(opponent, str):
        return RandomPolicy(spec._for_one_side())
    if isinstance(own := getattr(opponent, "spec", None), Spec) and own._form != spec._form:
        raise ValueError(f"{name} is a policy for {own}, but the game has {spec}")
    return opponent


def has_opponent(env: Any) -> bool:
    """Whether a functional or a live env is one side of a game."""
    is_functional = registry.has_spec(env)
    return any(
        isinstance(x, Versus | HostVersus) for x in (layers(env) if is_functional else [env])
    )
