"""Programs that tests start as real processes: `python -m tests.processes NAME ARGUMENT…`."""

import gc
import json
import os
import pathlib
import resource
import signal
import subprocess
import sys
import warnings
from unittest import mock

import jax
import numpy as np
import optax
import psutil
import pytest
from flax import linen as nn

import jaxrl
from jaxrl._helpers import builds
from jaxrl._helpers.checks import is_key
from jaxrl.algorithms import decision_transformer, dqn, ppo
from jaxrl.experiment.engine import compiled, quick_start, saver
from tests import probes
from tests.datasets import random_episodes
from tests.helpers import (
    TINY,
    TINY_DT,
    TINY_PPO,
    assert_close,
    assert_identical,
    member,
    timeless,
    train,
    watching,
)
from tools import programs

ROOT = pathlib.Path(__file__).parents[1]
# With a rate of 1, an SGD step is the raw gradient. Adam would hide a wrong factor.
RAW = TINY.replace(optimizer=optax.sgd, learning_rate=1, batch_size=8, replay="prioritized")
LONG = {"seeds": 2, "steps": 1500, "eval_every": 50, "keep_best": "evaluation/return_mean"}
SWITCH = 410


def start(name, *arguments, devices=1):
    variables = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", __name__, name, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, text=True, **pipes)


def finish(process, status=0):
    try:
        printed, complaints = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, complaints
    return printed


def counting(**options):
    """A long run of an algorithm that only counts."""
    return jaxrl.train(probes.spy, env="CartPole-v1", progress=False, **LONG | options)


def learning(**options):
    """A long run of DQN, which leaves cheap code at `SWITCH`."""
    with mock.patch.object(quick_start, "turns_online", return_value=SWITCH):
        return train(**LONG | options)


def waiting_run(out):
    """Prints each iteration's steps, and then waits for a line."""
    counting(out=out, callbacks=[lambda run: print(run.steps, flush=True) or sys.stdin.readline()])


def saving_run(out):
    """Prints each iteration's steps."""
    learning(out=out, checkpoint_every=30, callbacks=[lambda run: print(run.steps, flush=True)])


def at_a_prompt():
    """Ctrl-C arrives while the compiled loop runs, and again in the save. There is no `out`."""
    sys.ps1, save = ">>> ", saver.Saver.save

    def hurried(*arguments):
        saver.Saver.save = save
        os.kill(os.getpid(), signal.SIGINT)
        return save(*arguments)

    def interrupt(jitted, loop, carry, length, *others):
        if length:
            os.kill(os.getpid(), signal.SIGINT)

    saver.Saver.save = hurried
    with watching(compiled.advance, interrupt):
        run = counting()
    assert run.interrupted and 0 < run.steps < 50  # noqa: PT018
    jaxrl.Actor(run.policy())(np.zeros(4))
    assert not run.resume().interrupted
    _assert_same(run, counting())


def full_disk(out):
    """No file may grow past a limit: first one that stops checkpoints, and then the history."""
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    sys.dont_write_bytecode = True  # Python would keep a truncated file, and fail on it later.
    config = TINY.replace(buffer_size=5000)
    run = train(config=config, out=out, steps=100, checkpoint_every=100)
    for limit, steps in ((4000, 200), (2000, 600)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
        failing = pytest.raises(OSError, match="last checkpoint")
        with warnings.catch_warnings(record=True, action="always") as warned, failing:
            run.resume(steps=steps)
        assert ["cannot write to" in str(warning.message) for warning in warned] == [True]
        assert (run.steps, jaxrl.load(out).steps) == (steps, 100)
        assert os.listdir(f"{out}/checkpoints") == ["100"]
        assert pathlib.Path(out, "history.jsonl").read_text().endswith("}\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    run.resume()
    _assert_same(jaxrl.load(out), train(config=config, steps=600))


def too_much(_):
    """Each is refused by name, within a cap on memory and on processor time."""
    train(steps=100)
    used = psutil.Process()
    resource.setrlimit(resource.RLIMIT_DATA, (used.memory_info().data + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(used.cpu_times()[:2])) + 30,) * 2)
    for env in ("CartPole-v1", "Taxi-v4"):
        for name in ("num_envs", "seeds", "eval_episodes"):
            with pytest.raises(ValueError, match=name):
                train(env=env, **{name: 10**9})
        for play in (jaxrl.evaluate, jaxrl.collect):
            with pytest.raises(ValueError, match="episodes must"):
                play(env, lambda _: 0, episodes=10**9)
    with pytest.raises(ValueError, match="episodes must"):
        train(steps=None, episodes=10**9)
    with pytest.raises(ValueError, match="num_envs asks for 100,000 gymnasium envs"):
        train(env="Taxi-v4", num_envs=100_000)
    with pytest.raises(ValueError, match=r"networks and optimisers.*config\.hidden"):
        train(config=TINY.replace(hidden=(500_000, 500_000)))


def many_networks(_):
    """Where the limit on memory maps is near, training new networks stays below it."""
    train(steps=100)
    count, seen = builds.memory_maps, []
    limit = 2 * count()[0] + 200
    builds.memory_maps = lambda: (count()[0], limit)
    for width in range(2, 7):
        train(steps=100, config=TINY.replace(hidden=(width,)))
        seen.append(count()[0])
    assert seen[-1] - seen[0] < 500, seen


def either_width(out):
    """A run that was saved with 64-bit JAX loads without it, and the other way round."""
    for wide in (True, False):
        with jax.enable_x64(wide):
            run = train(config=TINY.replace(network=_Wide()), out=f"{out}/{wide}", steps=100)
            values = dqn.q_values(member(run.state, 0), np.ones(4))
        with jax.enable_x64(not wide):
            saved = jaxrl.load(f"{out}/{wide}", config=run.config)
            assert_close(dqn.q_values(member(saved.state, 0), np.ones(4)), values)
            assert saved.resume(steps=200, progress=False).steps == 200


class _Wide(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, param_dtype=float)(x)


def four_devices(out):
    one, held = jax.devices()[:1], []

    def note(jitted, *arguments):
        if not held:
            held.append((arguments[5], jitted.lower(*arguments).compile().as_text()))

    def layout_of(**options):
        with watching(compiled.advance, note):
            run, (mesh, program) = train(**options), held.pop()
        return run, tuple(mesh.shape.values()), "all-reduce" in program

    run, *layout = layout_of(seeds=7, steps=100, out=out)
    assert layout == [(4, 1), False]
    assert_close(run.state, train(seeds=7, steps=100, devices=one).state)

    varied = {"sweep": {"env.max_episode_steps": [2, 3, 4, 5, 6]}, "steps": 40, "eval_every": 40}
    run = train(schedules={"discount": {0: 0.5, 40: 1}}, **varied)
    for key in ("training/episode_length_mean", "evaluation/length_mean"):
        assert [row[key] for row in run.latest] == [2, 3, 4, 5, 6]

    first_update = {"config": RAW, "seeds": 2, "steps": 8, "eval_episodes": 0}
    run, *layout = layout_of(split_batch=True, **first_update)
    assert (layout, run.state.updates.tolist()) == ([(2, 2), True], [1, 1])
    assert_close(run.state, train(devices=one, **first_update).state)

    # Without `train`: a loop splits its batches under a mesh with a "batch" axis.
    config = TINY_DT.replace(optimizer=optax.sgd, learning_rate=1, warmup_updates=0)
    config = config.replace(max_grad_norm=None)
    data = random_episodes(jaxrl.envs.make("Pendulum-v1").spec, [5, 7])
    loop = jaxrl.loops.Offline(decision_transformer, data, config)
    state = decision_transformer.init(jax.random.key(0), data.spec, config)
    carry = loop.init(jax.random.key(1), state)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("batch",))):
        program = jax.jit(jaxrl.loops.Offline.run).lower(loop, carry, 1).compile()
        split = program(loop, carry, 1)
    assert "all-reduce" in program.as_text()
    assert_close(split, loop.run(carry, 1))

    hosted = {"env": "FrozenLake-v1", "seeds": 2, "steps": 30, "eval_episodes": 0}
    assert_close(train(split_batch=True, **hosted).state, train(devices=one, **hosted).state)


def spread(**options):
    """One seed in four envs, with replay that is large enough to be spread, and wraps round."""
    config = TINY.replace(buffer_size=256, batch_size=8, replay="prioritized", n_step=2)
    return train(**{"config": config, "num_envs": 4, "steps": 400, "eval_episodes": 0} | options)


def one_run_on_four_devices(out):
    devices, shares = jax.devices(), []

    def note(jitted, loop, carry, *_):
        large = (x for x in jax.tree.leaves(carry.buffer) if x.size >= 256)
        leaves = *large, *(x for x in jax.tree.leaves(carry.episodes) if not is_key(x))
        shares.extend(x.size / x.addressable_shards[0].data.size for x in leaves)

    with watching(compiled.advance, note):
        run = spread(split_batch=True, steps=300, out=out)
    assert set(shares) == {4}
    alone = spread(devices=devices[:1], steps=300)
    assert_close(run.state, alone.state)
    assert_close(*(x.history[-1]["training/episode_return_mean"] for x in (run, alone)))
    on_two = spread(split_batch=True, devices=devices[:2], out=out)
    assert_close(on_two.state, spread(devices=devices[:1]).state)

    options = {"env": "CartPole-v1", "num_envs": 8, "steps": 96, "eval_episodes": 0}
    options |= {"config": TINY_PPO, "tuned": False, "adapt": False, "progress": False}
    split = jaxrl.train(ppo, split_batch=True, **options)
    assert_close(split.state, jaxrl.train(ppo, devices=devices[:1], **options).state)


def shares_of_four_devices():
    """Each holds and computes about a quarter. Each has the networks and the draws whole."""
    for algorithm, config in [
        (dqn, dqn.Config(buffer_size=2**18, batch_size=4096)),
        (ppo, ppo.Config(rollout_steps=32)),
    ]:
        one, four = (
            programs.costs(programs.online(algorithm, "CartPole-v1", config, own, num_envs=1024))
            for own in (jax.devices()[:1], jax.devices())
        )
        assert np.all(np.divide(four, one) < 0.3), (one, four)


def host(index, port, out):
    """One of two processes, with two devices each."""
    address, index = f"127.0.0.1:{port}", int(index)
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    saver._CHECKPOINT_SECONDS = index * 1e9  # Their clocks disagree.
    logged = []
    logger = type("Logger", (), {"log": lambda *x: logged.append(x[2]), "close": lambda _: None})()
    stop = [lambda run: index == 1 and run.steps == 100]
    assert train(seeds=3, out=f"{out}/seeds", loggers=[logger], callbacks=stop).steps == 100
    assert logged == ([] if index else [100] * 3)

    def terminate(run):
        if index == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        train(seeds=3, steps=1000, out=f"{out}/seeds", callbacks=[terminate])
    except SystemExit as exit:
        print(exit.code)
    data = random_episodes(jaxrl.envs.make("CartPole-v1").spec, [5, 7])
    options = {"config": RAW.replace(replay="uniform"), "env": None, "data": data, "steps": 1}
    alone = train(devices=jax.local_devices()[:1], **options)
    assert_close(train(split_batch=True, **options).state, alone.state)
    spread(split_batch=True, steps=200, out=f"{out}/spread")
    spread(split_batch=True, steps=300, out=f"{out}/spread")


def _assert_same(run, whole):
    assert_identical(run.state, whole.state)
    assert json.dumps(timeless(run.history)) == json.dumps(timeless(whole.history))


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    gc.set_threshold(100_000)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    globals()[sys.argv[1]](*sys.argv[2:])
