"""A small run begins on cheap code, and leaves it at a turn that its shapes and settings fix."""

import functools
import gc

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl._helpers import builds
from jaxrl.algorithms import BUILT_IN, bc, tuned
from jaxrl.envs import TimeLimit
from jaxrl.experiment.engine import compiled, quick_start
from jaxrl.loops import Online
from jaxrl.loops.host import calls
from tests import probes
from tests.datasets import counter
from tests.helpers import TINY, TINY_BC, assert_identical, start_loop, timeless, train, watching
from tests.probes import spy

COUNTER = TimeLimit(probes.Counter(), 3)


def cheap_turns(name, env, seeds=1, config=None):
    algorithm = BUILT_IN[name]
    preset = isinstance(env, str) and tuned(algorithm, env)
    loop = Online(algorithm, env, **preset.loop if preset else {})
    config = config or (preset.config if preset else algorithm.Config())
    start = jax.vmap(functools.partial(start_loop, loop, config, algorithm=algorithm))
    return quick_start.turns_online(loop, jax.eval_shape(start, np.arange(seeds)))


@pytest.mark.tiers(quick=2)
@pytest.mark.parametrize(
    ("name", "env", "seeds", "least", "most"),
    [
        ("ppo", "CartPole-v1", 1, 100_000 // 16, 20_000),  # All of its tuned budget.
        ("ppo", "CartPole-v1", 64, 0, 0),
        ("dqn", "CartPole-v1", 4, 2000, 10_000),  # `make demo`.
        ("sac", "Pendulum-v1", 1, 4000, 10_000),
        ("rainbow", "CartPole-v1", 1, 0, 0),
        ("ppo", "pgx/minatar-breakout", 1, 0, 0),
    ],
)
def test_only_small_runs_begin_on_cheap_code(name, env, seeds, least, most):
    assert least <= cheap_turns(name, env, seeds) <= most


class Costly(probes.OneState):
    trips: int = jaxrl.static(default=1)

    def step(self, key, state, action):
        noise = jax.random.uniform(key, (1000,))
        mixed = jax.lax.scan(lambda x, _: (jnp.sin(x), None), noise, length=self.trips)[0]
        return (), jaxrl.TimeStep(jnp.ones(1), mixed.sum())


def test_the_envs_cost_counts():
    few, more, many = (cheap_turns("dqn", Costly(trips=n), config=TINY) for n in (1, 100, 10_000))
    assert few > 4 * more > many == 0


def builds_of(program, run):
    """Whether each of a program's calls in a run is cheap, with its arguments."""
    seen = []
    with watching(program, lambda jitted, *x: seen.append((jitted is program.cheap, *x))):
        run()
    return seen


def cheap_lengths(program, run):
    """The turns that cheap code takes, and then the others. No cheap one may come after those."""
    seen = [(is_cheap, int(length)) for is_cheap, _, _, length, *_ in builds_of(program, run)]
    assert (order := [is_cheap for is_cheap, _ in seen]) == sorted(order, reverse=True)
    return [sum(n for is_cheap, n in seen if is_cheap == wanted) for wanted in (True, False)]


def train_spy(**options):
    defaults = {"env": COUNTER, "steps": 30, "eval_every": 10, "progress": False}
    return functools.partial(jaxrl.train, spy, **defaults | options)


@pytest.fixture
def switch(monkeypatch):
    monkeypatch.setattr(quick_start, "turns_online", lambda *_: 13)
    monkeypatch.setattr(quick_start, "turns_offline", lambda *_: 13)


@pytest.mark.usefixtures("switch")
class TestTheSwitch:
    @pytest.mark.parametrize("budget", [{}, {"steps": None, "episodes": 10}], ids=str)
    def test_it_comes_at_its_turn_in_a_functional_env(self, budget):
        turns = []
        with watching(
            compiled.advance, lambda f, _, carry, *x: turns.append((f, carry.clock.item()))
        ):
            run = train_spy(**budget)()
        cheap = {int(turn) for jitted, turn in turns if jitted is compiled.advance.cheap}
        others = {int(turn) for jitted, turn in turns if jitted is compiled.advance.optimized}
        assert min(cheap) == 0 < max(cheap) < 13 == min(others)
        assert run.state.updates.tolist() == [30]

    def test_a_resumed_run_keeps_to_it_and_its_wait_counts_as_compiling(self, tmp_path):
        lengths = [
            cheap_lengths(compiled.advance, train_spy(steps=steps, out=tmp_path))
            for steps in (10, 20, 30)
        ]
        assert lengths == [[10, 0], [3, 7], [0, 10]]
        assert [row["time/compile"] > 0 for row in train_spy()().history] == [True, True, False]

    def test_and_on_data(self):
        run = functools.partial(jaxrl.train, bc, data=counter(), config=TINY_BC, progress=False)
        assert cheap_lengths(compiled.learn, functools.partial(run, steps=30)) == [13, 17]

    def test_and_in_a_gymnasium_env(self):
        env = functools.partial(gymnasium.make, "FrozenLake-v1")
        run = functools.partial(train, env=env, steps=30, eval_episodes=0)
        assert [call[0] for call in builds_of(calls.turn, run)] == [True] * 13 + [False] * 17

    def test_it_can_be_turned_off_and_a_loaded_run_remembers_that(self, tmp_path):
        off = functools.partial(train, quick_start=False, steps=5, out=tmp_path)
        assert cheap_lengths(compiled.advance, off) == [0, 5]
        on_from_there = functools.partial(jaxrl.load(tmp_path).resume, steps=9, progress=False)
        assert cheap_lengths(compiled.advance, on_from_there) == [0, 4]
        assert {call[0] for call in builds_of(compiled.score, train_spy(quick_start=False))} == {
            False
        }

    @pytest.mark.parametrize(
        ("options", "is_ahead"),
        [({}, True), ({"steps": 13}, False), ({"callbacks": [lambda _: False]}, False)],
    )
    def test_what_is_sure_to_be_needed_is_compiled_ahead(self, options, is_ahead, monkeypatch):
        started = []

        def noting(method):
            def noted(builds, position, *arguments):
                started.extend([position] * (builds._program is compiled.advance))
                return method(builds, position, *arguments)

            return noted

        for name in ("start", "__call__"):
            monkeypatch.setattr(builds.Builds, name, noting(getattr(builds.Builds, name)))
        train_spy(**options)()
        assert (13 in started[: started.index(10)]) == is_ahead


@pytest.mark.tiers(quick=0)
@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("replay", [{}, {"replay": "prioritized", "n_step": 3}], ids=str)
def test_cheap_code_never_copies_the_buffer(replay, seeds):
    loop = Online(BUILT_IN["dqn"], "CartPole-v1", num_envs=2, warmup=9)
    start = functools.partial(start_loop, loop, TINY.replace(buffer_size=1_000_003, **replay))
    carries = jax.eval_shape(jax.vmap(start), np.arange(seeds))
    program = compiled.advance.cheap.lower(loop, carries, 9, None, False, None).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1_000_000


def test_evaluation_leaves_cheap_code_after_its_share(monkeypatch):
    monkeypatch.setattr(quick_start, "evaluations", lambda *_: 2)
    assert [call[0] for call in builds_of(compiled.score, train_spy())] == [True, True, False]


class Factorising(probes.OneState):
    """XLA hands YNNPACK the factor in column-major order, which that refuses as it runs."""

    def step(self, key, state, action):
        factor = jnp.linalg.qr(jax.random.normal(key, (64, 64)))[0] * 2
        return factor, jaxrl.TimeStep(jnp.ones(1), 1.0)

    def reset(self, key):
        return jnp.eye(64), jaxrl.TimeStep(jnp.ones(1))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has cheap code")
class TestFallingBack:
    def test_from_a_kernel_that_would_fail_with_the_carry_consumed(self):
        program = builds.Program(lambda key: jax.nn.initializers.orthogonal(2)(key, (64, 64)))
        with pytest.raises(jax.errors.JaxRuntimeError, match="unsupported layout"):
            np.asarray(program.cheap(jax.random.key(0)))
        found = np.asarray(builds.Builds(program, 1)(0, jax.random.key(0)))
        np.testing.assert_allclose(found @ found.T, 4 * np.eye(64), atol=1e-5)

    def test_from_one_with_too_many_axes(self):
        x = np.ones((3,) * 9, np.float32)
        assert builds.Builds(builds.Program(lambda x: x * x + x), 1)(0, x).max() == 2

    @pytest.mark.usefixtures("switch")
    def test_so_an_env_may_use_linear_algebra(self):
        run = train_spy(env=Factorising(), eval_episodes=0)
        assert cheap_lengths(compiled.advance, run) == [0, 30]

    def test_from_a_build_that_does_not_compile(self):
        program = builds.Program(lambda x: 2 * x)
        program.cheap = jax.jit(lambda x: 2 * x, compiler_options={"no_such_option": 1})
        assert builds.Builds(program, 1)(0, np.float32(3)) == 6


def test_what_is_compiled_ahead_is_used_and_with_jit_turned_off_nothing_is(compilations):
    with jax.disable_jit():
        builds.Builds(builds.Program(lambda: pytest.fail("it was traced")), 1).start(0)
    program = builds.Program(lambda x: 2 * x)
    both = builds.Builds(program, 1)
    for position, jitted in enumerate([program.cheap, program.optimized]):
        compilations.clear()
        both.start(position, jax.ShapeDtypeStruct((3,), np.float32))
        assert both(position, np.ones(3, np.float32)).tolist() == [2, 2, 2]
        assert (both.at(position), len(compilations)) == (jitted, 1)


def test_a_run_traces_its_update_once_and_a_users_once_more_to_notice_edits():
    traces = []

    class Noting(probes.Spy):
        def update(self, state, batch):
            traces.append(None)
            return super().update(state, batch)

    jaxrl.train(Noting(), env=COUNTER, steps=4, update_every=2, seeds=2, progress=False)
    assert len(traces) == 2


def test_garbage_is_collected_as_usual_once_the_run_is_set_up(request):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)
    seen = []
    train_spy(callbacks=[lambda _: seen.append(gc.get_threshold()[0])])()
    assert seen == [700] * 3


@pytest.mark.optimized
def test_the_builds_round_apart_and_a_run_resumes_to_the_bit_on_both_sides(monkeypatch, tmp_path):
    monkeypatch.setattr(quick_start, "turns_online", lambda *_: 230)
    run = functools.partial(train, config=TINY, steps=400)
    whole = run()
    with pytest.raises(AssertionError):
        assert_identical(run(quick_start=False).state.params, whole.state.params)
    for stop in (100, 200, 300):
        run(steps=stop, out=tmp_path)
    assert_identical(run(out=tmp_path).state, whole.state)
    np.testing.assert_equal(timeless(jaxrl.load(tmp_path).history), timeless(whole.history))
