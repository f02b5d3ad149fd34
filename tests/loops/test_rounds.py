"""The programs that the loops make: scanned blocks, and no work that is not due."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl._helpers.programs import LoweredProgram, trips
from jaxrl.algorithms import bc, dqn, ppo, td3
from jaxrl.loops import Offline, Online, learner, offline, rounds, update_steps
from tests import probes
from tests.datasets import random_episodes
from tests.helpers import (
    TINY,
    TINY_BC,
    TINY_PPO,
    TINY_TD3,
    assert_close,
    assert_identical,
    start_loop,
)

LOOPS = {
    "dqn": (dqn, "CartPole-v1", TINY, {"warmup": 9}),
    "a round of two": (dqn, "CartPole-v1", TINY, {"update_every": 2, "num_updates": 2}),
    "td3": (td3, "Pendulum-v1", TINY_TD3, {"update_every": 3, "num_envs": 2}),
    "a long round": (ppo, "CartPole-v1", TINY_PPO.replace(rollout_steps=20), {"num_envs": 2}),
}


def started(name, shapes=False):
    algorithm, env, config, schedule = LOOPS[name]
    loop = Online(algorithm, env, **schedule)
    if shapes:
        return loop, jax.eval_shape(lambda: start_loop(loop, config, algorithm=algorithm))
    return loop, start_loop(loop, config, algorithm=algorithm)


def scans(program, having):
    """The lengths of the scans that never stop a GPU, and have an operation of this name."""
    return [
        trips(op)
        for op in program.operations()
        if op.name == "stablehlo.while" and trips(op) and not program.stops(op)
        if any(inner.name == f"stablehlo.{having}" for inner in program.operations(op))
    ]


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize(
    ("name", "having", "length"),  # Only Adam takes a root, and only the env a sine.
    [
        ("dqn", "sqrt", 64),
        ("a round of two", "sqrt", 32),
        ("td3", "sqrt", 21),
        ("a long round", "sine", 19),
    ],
)
def test_run_scans_blocks_on_a_gpu(name, having, length):
    loop, carry = started(name, shapes=True)
    program = LoweredProgram(lambda carry, steps: loop.run(carry, steps), carry, 100)
    assert length in scans(program, having)
    assert program.stops(), "the loops around the blocks have no fixed length"


def test_so_do_the_offline_loop_with_an_epochs_order_and_evaluation():
    env, config = jaxrl.envs.make("CartPole-v1"), TINY_BC.replace(replacement=False)
    loop = Offline(bc, random_episodes(env.spec, [5, 1, 7, 2]), config)
    carry = loop.init(jax.random.key(0), bc.init(jax.random.key(1), env.spec, config))
    assert 16 in scans(LoweredProgram(loop.run, carry, 100), "sqrt")
    program = LoweredProgram(
        lambda state: jaxrl.evaluate(env, bc.policy(state), episodes=3), carry.state
    )
    assert (scans(program, "sine"), program.stops()) == ([10], ["while_loop"])


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("name", LOOPS)
def test_a_cpus_program_scans_one_copy_of_the_step_and_the_update_and_has_no_threefry(name):
    loop, carry = started(name, shapes=True)
    whole = LoweredProgram(lambda carry, steps: loop.run(carry, steps), carry, 100, platform="cpu")
    (block,) = (op for op in whole.operations() if op.name == "stablehlo.while" and trips(op) == 64)
    once = LoweredProgram(rounds._turns(loop, update_steps.learn_if_due)[1], carry, platform="cpu")

    def count(program, within=None):
        names = [op.name for op in program.operations(within)]
        return [names.count(f"stablehlo.{name}") for name in ("sine", "dot_general")]

    assert count(whole) == count(whole, block) == count(once)
    assert min(count(once)) > 0
    assert "threefry" not in str(whole._module)


def test_and_so_does_the_offline_one():
    env = jaxrl.envs.make("CartPole-v1")
    loop = Offline(bc, random_episodes(env.spec, [5, 1, 7, 2]), TINY_BC)
    carry = loop.init(jax.random.key(0), bc.init(jax.random.key(1), env.spec, TINY_BC))
    whole = LoweredProgram(loop.run, carry, 100, platform="cpu")
    once = LoweredProgram(offline.learn, loop._feed, carry, platform="cpu")
    products = [[op for op in x.operations() if "dot" in op.name] for x in (whole, once)]
    assert len(products[0]) == len(products[1]) > 0
    assert [trips(op) for op in whole.operations() if op.name == "stablehlo.while"] == [None, 16]


def in_pieces(run, loop, carry):
    for turns in [1, 7] * 10 + [70, 150]:
        carry = run(loop, carry, turns)
    return carry


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["td3", "a long round"])
def test_any_split_into_calls_gives_the_same_bits(name):
    loop, first = started(name)
    run = jax.jit(rounds.advance)
    whole = run(loop, first, 300)
    assert whole.updates > 10
    assert_identical(in_pieces(run, loop, first), whole)


@pytest.mark.tiers(quick=0, ci=3)
@pytest.mark.parametrize("name", LOOPS)
def test_an_accelerators_form_of_the_loop_takes_the_same_turns(name):
    @jax.jit
    def run(loop, carry, length, until=None):
        collect, learn = rounds._turns(loop, update_steps.learn)
        return rounds._without_branches(loop, collect, learn, carry, length, until)

    loop, first = started(name)
    whole = run(loop, first, 300)
    assert whole.updates > 10
    assert_identical(in_pieces(run, loop, first), whole)
    assert_close(whole, jax.jit(rounds.advance)(loop, first, 300))
    if name == "a round of two":
        stopped = run(loop, first, 300, 5)
        assert stopped.finished == 5
        assert_close(stopped, jax.jit(rounds.advance)(loop, first, stopped.clock.item()))


class Frames(jaxrl.Settings):
    spec = jaxrl.Spec(jaxrl.Box(0, 255, (4, 84, 84), np.uint8), jaxrl.Discrete(3))

    def reset(self, key):
        return jnp.uint8(0), jaxrl.TimeStep(jnp.zeros((4, 84, 84), jnp.uint8))

    def step(self, key, state, action):
        return state + 1, jaxrl.TimeStep(jnp.full((4, 84, 84), state), reward=1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "config"),
    [(ppo, ppo.Config(rollout_steps=32)), (dqn, dqn.Config(buffer_size=100, batch_size=32))],
)
def test_a_turn_that_only_collects_costs_what_acting_costs(algorithm, config):
    """By XLA's own count of operations, with images."""
    loop = Online(algorithm, Frames())
    carry = jax.eval_shape(lambda: start_loop(loop, config, algorithm=algorithm))

    def operations(function):
        return jax.jit(function).lower(carry).compile().cost_analysis()["flops"]

    def act(carry):
        policy = learner.behaviour(loop, carry)
        return policy.act(policy.initial_memory(), carry.key, loop.env.reset(None)[1])

    def turn(which):
        return rounds._turns(loop, update_steps.learn)[which]

    acting = operations(act)
    assert operations(turn(0)) < 1.5 * acting
    assert operations(turn(1)) > 20 * acting


def test_only_turns_that_are_due_reach_the_update():
    made = []

    def update(state, batch):
        jax.debug.callback(made.append, state.observed)
        return probes.spy.update(state, batch)

    names = {name: getattr(probes.spy, name) for name in ("init", "policy", "buffer", "observe")}
    algorithm = type("Counting", (), {k: staticmethod(v) for k, v in names.items()})()
    algorithm.update = update
    loop = Online(algorithm, probes.Counter(), warmup=50, update_every=4)
    jax.block_until_ready(loop.run(start_loop(loop, probes.spy.Config(), algorithm=algorithm), 200))
    assert [int(observed) + 1 for observed in made] == list(range(52, 201, 4))


class EveryThird(jaxrl.data.ReplayBuffer):
    def ready(self, state):
        return state.size % 3 == 0


@pytest.mark.parametrize("period", [None, 3, 0, jnp.int32(3)], ids=repr)
def test_a_users_buffer_gets_its_updates_with_or_without_a_promise(period):
    class Promising(EveryThird):
        def when_ready(self, state, count):
            return 3 - state.size % 3, period

    class Own(probes.Spy):
        def buffer(self, config, spec):
            return (EveryThird if period is None else Promising)(1000, 1)

    loop = Online(algorithm := Own(), probes.Counter())
    carry = start_loop(loop, probes.spy.Config(), algorithm=algorithm)
    if period is None or repr(period) == "3":
        assert loop.run(carry, 200)[0].state.updates == 66
    else:
        with pytest.raises((TypeError, ValueError), match="when_ready"):
            loop.run(carry, 200)
