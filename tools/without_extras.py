"""Run where jaxrl has no extras: each feature that needs one must say which."""

import importlib.metadata
import pathlib
import platform
import sys

import jax

import jaxrl

# The other extras are for working on jaxrl, or for its notebooks.
_FOR_FEATURES = set(importlib.metadata.metadata("jaxrl").get_all("Provides-Extra"))
_FOR_FEATURES -= {"bench", "dev", "notebooks", "test"}
_FOR_FEATURES -= {"jumanji", "pettingzoo"}  # The user imports their envs, and jaxrl nothing.

package = pathlib.Path(jaxrl.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
assert (package / "py.typed").exists()

env = "CartPole-v1"
policy = jaxrl.random_policy(env)
data = jaxrl.collect(env, policy, episodes=2)
data.save("data.npz")
run = jaxrl.train(jaxrl.algorithms.bc, data=jaxrl.data.load("data.npz"), steps=1, out="run")
pathlib.Path("table.csv").write_text("x,action,reward\n0.5,a,1\n0.2,b,0\n")
pathlib.Path("data.hdf5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))

uses = [
    ("atari", lambda: jaxrl.envs.make("ALE/Pong-v5")),
    ("export", lambda: jaxrl.export(policy, "policy.jax")),
    ("gymnax", lambda: jaxrl.envs.from_gymnax("Breakout-MinAtar")),
    ("hdf5", lambda: jaxrl.data.load("data.hdf5")),
    ("jaxmarl", lambda: jaxrl.envs.from_jaxmarl("MPE_simple_spread_v3")),
    ("mctx", lambda: jaxrl.train(jaxrl.algorithms.alphazero, env=env, steps=100)),
    ("minari", lambda: data.save("data-v0", format="minari")),
    ("mujoco", lambda: jaxrl.envs.make("Hopper-v5")),
    ("onnx", lambda: jaxrl.export(run.policy(), "policy.onnx")),
    ("pgx", lambda: jaxrl.envs.make("pgx/minatar-breakout")),
    ("playground", lambda: jaxrl.envs.make("playground/CartpoleBalance")),
    ("plot", jaxrl.load("run").plot),
    ("tables", lambda: jaxrl.data.load("table.csv")),
    ("tables", run.to_pandas),
    ("tensorboard", lambda: jaxrl.loggers.TensorBoard("board")),
    ("tune", lambda: jaxrl.tune(jaxrl.algorithms.dqn, env=env)),
    ("video", lambda: jaxrl.record(env, policy, "episode.gif")),
    ("video", lambda: jaxrl.record(env, policy, "episode.mp4")),
    ("video", lambda: jaxrl.run_episode(env, policy, render=True)),
    ("wandb", jaxrl.loggers.WandB),
]
assert {extra for extra, _ in uses} == _FOR_FEATURES
for extra, use in uses:
    message = "no error"
    try:
        use()
    except ImportError as error:
        message = str(error)
    assert f"`{extra}` extra" in message, f"without {extra}: {message}"
print(f"Python {platform.python_version()}, JAX {jax.__version__}: each missing extra names itself")
