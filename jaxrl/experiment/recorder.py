"""`jaxrl.record`: a GIF or a video of a policy."""

import contextlib
import os
import pathlib
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_choice, check_number, check_size
from jaxrl._helpers.extras import need
from jaxrl.data import Trajectory
from jaxrl.envs.host import env_sources
from jaxrl.envs.registry import resolve
from jaxrl.loops.host.episodes import frame_rate, opened, run_episode
from jaxrl.loops.opponents import Opponent
from jaxrl.types import Policy, PyTree

_CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9"}
_EVEN_SIDES = "pad=ceil(iw/2)*2:ceil(ih/2)*2"  # Which both codecs need.

_Write = Callable[[NDArray[np.uint8]], Any]


def record(
    env: Any,
    policy: Policy | Callable[[PyTree], Any],
    path: str | os.PathLike[str],
    *,
    episodes: int = 1,
    key: jax.Array | None = None,
    max_steps: int = 1000,
    fps: float | None = None,
    opponent: Opponent | None = None,
) -> list[Trajectory]:
    """Writes episodes of a policy to a file, and returns their trajectories.

    Args:
        env: An id, a functional env with a `render` method, or a gymnasium env, or a function
            that makes one, with `render_mode="rgb_array"`.
        policy: A Policy, or a function from an observation to an action.
        path: A file that ends in .gif, .mp4 or .webm. It is replaced only by a whole recording.
        episodes: How many episodes. Their `mdp_id`s count from 0.
        key: The source of all randomness; by default `jax.random.key(0)`.
        max_steps: Where an episode is cut.
        fps: Frames a second; by default the env's own rate.
        opponent: In a two-player game, "random" (the default), a Policy or a function. The policy
            moves first in half of the episodes.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a path, got {path!r}")
    file = pathlib.Path(path).expanduser()
    suffix = file.suffix.lower()
    check_choice("the suffix of path", suffix, (".gif", *_CODECS))
    if file.is_dir():
        raise IsADirectoryError(f"path must be a file, but {file} is a folder")
    check_size("episodes", episodes)
    if fps is not None:
        check_number("fps", fps, above=0)

    with contextlib.ExitStack() as stack:
        env = env_sources.for_policy(env, policy)
        is_hosted = env_sources.is_hosted(env)
        live = stack.enter_context(opened(env, draws=True)) if is_hosted else resolve(env)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.stem}.tmp{suffix}")
        stack.callback(draft.unlink, missing_ok=True)
        with (_gif if suffix == ".gif" else _video)(draft, fps or frame_rate(live)) as write:
            trajectories = [
                run_episode(
                    live,
                    policy,
                    mdp_id=i,
                    key=key,
                    max_steps=max_steps,
                    opponent=opponent,
                    render=lambda frame: write(_checked(frame)),
                )
                for i in range(episodes)
            ]
        draft.replace(file)
    return trajectories


def _checked(frame: Any) -> NDArray[np.uint8]:
    image = np.asarray(frame)
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8:
        raise ValueError(
            f"env.render must give a uint8 image of shape (height, width, 3), got {image.dtype}"
            f"{list(image.shape)}; make a gymnasium env with render_mode='rgb_array'"
        )
    return image


@contextlib.contextmanager
def _gif(file: pathlib.Path, fps: float) -> Iterator[_Write]:
    image = need("PIL.Image", "GIFs", "video")
    frames: list[Any] = []
    yield lambda frame: frames.append(
        image.fromarray(frame).quantize(method=image.Quantize.FASTOCTREE)
    )
    # A GIF counts in hundredths of a second, and viewers slow down any frame shorter than two.
    duration = 10 * max(2, round(100 / fps))
    frames[0].save(file, save_all=True, append_images=frames[1:], duration=duration, loop=0)


@contextlib.contextmanager
def _video(file: pathlib.Path, fps: float) -> Iterator[_Write]:
    """Pipes frames to FFmpeg. imageio's own writer forks, which is not safe beside JAX."""
    program = need("imageio_ffmpeg", "videos", "video").get_ffmpeg_exe()
    ffmpeg: Any = None

    def write(frame: NDArray[np.uint8]) -> None:
        nonlocal ffmpeg
        if ffmpeg is None:
            size = f"{frame.shape[1]}x{frame.shape[0]}"
            source = f"-loglevel error -y -f rawvideo -pix_fmt rgb24 -s {size} -r {fps} -i -"
            target = f"-vf {_EVEN_SIDES} -c:v {_CODECS[file.suffix]} -pix_fmt yuv420p"
            command = [program, *source.split(), *target.split(), file.absolute()]
            ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        with contextlib.suppress(BrokenPipeError):  # Its own message, below, says more.
            ffmpeg.stdin.write(frame.tobytes())

    try:
        yield write
    finally:
        complaint = ffmpeg and ffmpeg.communicate()[1]
    if ffmpeg.returncode:
        raise OSError(f"FFmpeg could not write the video: {complaint.decode(errors='replace')}")
