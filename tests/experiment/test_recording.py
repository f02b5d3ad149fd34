import os
import subprocess
import sys

import gymnasium
import imageio_ffmpeg
import jax
import numpy as np
import pygame
import pytest
from PIL import Image, ImageSequence

import jaxrl
from jaxrl.envs.registry import BUILT_IN
from tests.gym_probes import Counter


class Fading(Counter):
    """Its picture, of odd sides, gets brighter at each step."""

    render_mode = "rgb_array"
    metadata = {"render_fps": 10}  # noqa: RUF012

    def render(self):
        return np.full((21, 33, 3), 60 * self.place[1], np.uint8)


def test_a_gif_has_a_frame_for_each_observation(tmp_path):
    trajectories = jaxrl.record(Fading, lambda _: 0, tmp_path / "new" / "a.gif", episodes=2)
    assert [(t[0].mdp_id, len(t)) for t in trajectories] == [(0, 3), (1, 3)]
    with Image.open(tmp_path / "new" / "a.gif") as gif:
        frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
        assert gif.info["duration"] == 100
    assert [frame.mean() for frame in frames] == [0, 60, 120, 180] * 2
    assert os.listdir(tmp_path / "new") == ["a.gif"]


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
def test_a_video_has_a_frame_for_each_observation(tmp_path, suffix):
    jaxrl.record(Fading(), lambda _: 0, tmp_path / f"a.{suffix}", fps=5)
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", tmp_path / f"a.{suffix}"]
    result = subprocess.run(
        [*command, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"], capture_output=True
    )
    assert b" 5 fps" in result.stderr
    frames = np.frombuffer(result.stdout, np.uint8).reshape(-1, 22, 34, 3)
    np.testing.assert_allclose(frames[:, :16, :32].mean(axis=(1, 2, 3)), [0, 60, 120, 180], atol=3)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("id", BUILT_IN)
def test_every_built_in_env_can_be_recorded(tmp_path, id):
    spec = jaxrl.envs.make(id).spec
    action = np.zeros((*spec.agent_shape, *spec.action.shape), spec.action.dtype)
    jaxrl.record(id, lambda _: action, tmp_path / "a.gif", max_steps=8)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames > 1  # Equal frames would have been merged.


def test_a_built_in_env_looks_as_gymnasiums_does():
    theirs = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    observation, _ = theirs.reset(seed=0)
    theirs.unwrapped.state = state = 20 * observation
    np.testing.assert_array_equal(jaxrl.envs.CartPole().render(state), theirs.render())


def test_a_window_shows_each_frame_as_it_comes():
    def look(step):
        seen.append(pygame.surfarray.array3d(pygame.display.get_surface()))

    seen = []
    jaxrl.run_episode(Fading(), lambda _: 0, render=True, post_step=look)
    assert [(x.shape, x.mean()) for x in seen] == [((33, 21, 3), v) for v in (60, 120, 180)]
    assert not pygame.display.get_init()


def test_a_recording_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "a.mp4").write_text("old")
    with pytest.raises(ZeroDivisionError):
        jaxrl.record(Fading(fails_at=2), lambda _: 0, tmp_path / "a.mp4")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.mp4", "old")]


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (Fading, "a.txt", "the suffix of path must be one of '.gif'"),
        (Counter, "a.gif", "make it with render_mode='rgb_array'"),
        (lambda: gymnasium.make("Taxi-v4", render_mode="ansi"), "a.gif", "must give a uint8 image"),
    ],
)
def test_bad_arguments_are_named(tmp_path, env, name, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.record(env, lambda _: 0, tmp_path / name, key=jax.random.key(0))
    assert os.listdir(tmp_path) == []


def test_a_missing_extra_names_itself(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(ImportError, match="`video` extra"):
        jaxrl.record(Fading, lambda _: 0, tmp_path / "a.mp4")
