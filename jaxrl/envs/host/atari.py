"""Atari games with the preprocessing of Machado et al. (2018), under ids like Atari/Pong-v5."""

from typing import Any

from jaxrl._helpers.extras import need

RAW, PREPROCESSED = "ALE/", "Atari/"
SHAPE = 4, 84, 84
_MOST_STEPS = 27_000  # Half an hour of play.


def preprocessed_id(id: str) -> str | None:
    """The id of a game with preprocessing, given that or ALE's own; None for any other id."""
    for prefix in (RAW, PREPROCESSED):
        if id.removeprefix("ale_py:").startswith(prefix):
            return PREPROCESSED + id.partition(prefix)[2]
    return None


def register(id: str) -> None:
    """Makes an Atari id of either kind known to gymnasium."""
    import gymnasium

    need("ale_py", "Atari games", "atari")
    if id.startswith(PREPROCESSED) and id not in gymnasium.registry:
        game = gymnasium.spec(RAW + id.removeprefix(PREPROCESSED)).id
        entry = f"{__name__}:{make.__name__}"
        gymnasium.register(id, entry, kwargs={"game": game})


def make(game: str, **options: Any) -> Any:
    """Four grey frames of 84 × 84, each the brighter of two, and rewards clipped to ±1.

    An action lasts four frames, and is sticky. `info["episode"]` has the game's own score.
    """
    import gymnasium
    from gymnasium import wrappers

    register(game)
    need("cv2", "Atari games", "atari")
    env = gymnasium.make(game, frameskip=1, obs_type="grayscale", **options)
    env = wrappers.AtariPreprocessing(env, noop_max=0, screen_size=SHAPE[1])
    env = wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, _MOST_STEPS))
    return wrappers.FrameStackObservation(wrappers.ClipReward(env, -1, 1), SHAPE[0])


def check_unclipped(vector: Any) -> None:
    """Refuses ALE's own vector env if it clips rewards, since nothing then tells a game's score."""
    base = getattr(vector, "unwrapped", vector)
    arguments = getattr(getattr(base, "spec", None), "kwargs", {})  # The env keeps no other record.
    if type(base).__module__.startswith("ale_py.") and arguments.get("reward_clipping", True):
        raise ValueError(
            "ALE's vector env clips rewards by default, and does not report the game's score. Pass "
            'an id such as "Atari/Pong-v5" with num_envs, which learns from clipped rewards and '
            "reports the score; or make it with gymnasium.make_vec(..., reward_clipping=False)"
        )
