"""From data into an env: prior data in each batch, cloned actors, and logged_dqn going on."""

import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import bc, cql, dqn, logged_dqn, ppo, sac
from jaxrl.cli import main
from jaxrl.loops import prefill, prior
from tests.datasets import random_episodes
from tests.helpers import (
    TINY,
    TINY_BC,
    TINY_LOGGED,
    TINY_PPO,
    TINY_SAC,
    assert_identical,
    member,
    start_loop,
    train,
)

CARTPOLE, PENDULUM = (jaxrl.envs.make(id).spec for id in ("CartPole-v1", "Pendulum-v1"))
# CartPole's own rewards are 1, so each row's sign tells where it came from.
DATA = random_episodes(CARTPOLE, [30, 4, 27])._with_rows(reward=-np.arange(1, 62, dtype=np.float32))
QUIET = {"progress": False, "eval_episodes": 0}


def counting_update(state, batch):
    state, metrics = dqn.update(state, batch)
    return state, metrics | {"share": jnp.mean(batch.reward < 0)}


COUNTING = types.SimpleNamespace(**{n: getattr(dqn, n) for n in dqn.__all__})
COUNTING.update = counting_update


class TestPrior:
    @pytest.mark.tiers(quick=0, ci=1)
    @pytest.mark.parametrize("env", ["CartPole-v1", lambda: gymnasium.make("CartPole-v1")])
    def test_its_share_holds_long_after_replay_has_turned_over(self, env, tmp_path):
        def run(**options):
            shared = {"env": env, "config": TINY, "eval_every": 100, "prior": DATA, **QUIET}
            return jaxrl.train(COUNTING, adapt=False, **shared | options)

        whole = run(steps=300, prior_share=0.25)
        assert [row["training/share_mean"] for row in whole.history] == [0.25] * 3
        assert run(steps=100).latest[0]["training/share_mean"] == 0.5

        run(steps=100, prior_share=0.25, out=tmp_path)
        with pytest.raises(ValueError, match="give prior again"):
            run(steps=300, prior=None, out=tmp_path)
        with pytest.raises(ValueError, match=r"prior.share was 0.25, and is now 0.5"):
            run(steps=300, out=tmp_path)
        if isinstance(env, str):  # A resumed run resets gymnasium's envs.
            loaded = jaxrl.load(tmp_path, algorithm=COUNTING)
            with pytest.raises(TypeError, match="prior is needed again"):
                loaded.resume(steps=300)
            assert_identical(loaded.resume(steps=300, prior=DATA, **QUIET).state, whole.state)

    @pytest.mark.thorough
    def test_rows_are_windows_of_the_data_and_every_place_in_a_batch_is_as_likely(self):
        config = TINY.replace(n_step=2, discount=0.5, replay="prioritized")
        loop = jaxrl.loops.Online(dqn, "CartPole-v1", num_envs=2)
        given = prior.Given.of(loop, config, DATA, 0.3)
        carry = prior.added(loop, start_loop(loop, config), given)
        empty = dqn.buffer(config, CARTPOLE).sample(carry.buffer, jax.random.key(0))
        keys = jax.random.split(jax.random.key(0), 4000)
        rows, is_prior = jax.vmap(lambda key: prior.mixed(loop, carry, empty, key))(keys)

        np.testing.assert_allclose(is_prior.mean(axis=0), 0.3, atol=0.03)
        assert set(np.asarray(is_prior.sum(axis=1))) == {1, 2}
        assert not rows.reward[~is_prior].any()
        ends = {30, 31, 34, 61}  # Of each episode, and of the first env's stretch.
        windows = {-i - 0.5 * (i + 1) * (i not in ends) for i in range(1, 62)}
        assert set(np.asarray(rows.reward[is_prior])) == windows | {-1}  # One row is there twice.

    def test_short_episodes_of_stacked_frames_are_all_kept(self):
        spec = jaxrl.Spec(jaxrl.Box(0, 999, (4, 2)), jaxrl.Discrete(2))
        stacks = (np.arange(60)[:, None] + np.arange(4) + np.arange(60)[:, None] // 3 * 9) * 1.0
        seen = np.stack([stacks] * 2, axis=2)
        rows = {"action": np.zeros(60, int), "reward": np.arange(60), "lengths": [3] * 20}
        data = jaxrl.data.Episodes.from_arrays(
            observation=seen, next_observation=seen + 1, **rows, env=spec
        ).with_endings("truncated")
        loop = types.SimpleNamespace(
            algorithm=dqn, env=types.SimpleNamespace(spec=spec), num_envs=2
        )
        given = prior.Given.of(loop, config := TINY.replace(frame_stack=4), data, 0.5)
        buffer = dqn.buffer(config.replace(buffer_size=given.capacity), spec)
        like = member(given.turns, 0).replace(log_prob=np.zeros(2, np.float32))
        stored = prefill.filled(buffer, buffer.init(like), like, given.turns)
        keys = jax.random.split(jax.random.key(0), 500)
        drawn = jax.jit(jax.vmap(buffer.sample, (None, 0)))(stored, keys)
        assert len(np.unique(drawn.reward)) == 60

    def test_what_cannot_serve_is_refused(self):
        with pytest.raises(ValueError, match="prior_share needs prior"):
            train(prior_share=0.5)
        with pytest.raises(ValueError, match="prior_share must be"):
            train(prior=DATA, prior_share=1.5)
        with pytest.raises(ValueError, match="prior does not fit env"):
            train(prior=random_episodes(PENDULUM, [3]))
        with pytest.raises(ValueError, match="prior needs a replay buffer"):
            jaxrl.train(ppo, env="CartPole-v1", prior=DATA)


def clone(spec, config=TINY_BC):
    state = bc.init(jax.random.key(0), spec, config)
    return bc.prepare(state, data := random_episodes(spec, [20])), data


PARTS = jaxrl.Spec(
    {"place": jaxrl.Box(2, 9, (2, 2)), "gear": jaxrl.Discrete(3)}, jaxrl.Box([0, -3], [8, -1])
)


class TestClone:
    @pytest.mark.tiers(quick=0, ci=2)
    @pytest.mark.parametrize(
        ("algorithm", "spec"),
        [(sac, PARTS), (ppo, PARTS), (ppo, CARTPOLE)],
        ids=["sac", "ppo", "discrete"],
    )
    def test_the_actor_starts_as_the_clone(self, algorithm, spec):
        cloned, data = clone(spec)
        state = algorithm.from_clone(jax.random.key(1), cloned, algorithm.Config())

        def actions(policy):
            act = jax.vmap(lambda x: policy.act((), jax.random.key(0), jaxrl.TimeStep(x))[1])
            return jax.jit(act)(data.observation)

        expected = actions(bc.policy(cloned))
        assert len(np.unique(expected)) > 1
        np.testing.assert_allclose(actions(algorithm.policy(state)), expected, atol=1e-5)

    @pytest.mark.tiers(quick=0, ci=1)
    @pytest.mark.parametrize(("algorithm", "config"), [(sac, TINY_SAC), (ppo, TINY_PPO)])
    def test_only_the_critic_learns_at_first(self, algorithm, config):
        cloned, states = clone(PENDULUM)[0], []
        config = config.replace(critic_warmup=5 if algorithm is ppo else 17)
        options = {
            "steps": 40,
            "eval_every": 20,
            "tuned": False,
            "adapt": False,
            "callbacks": [lambda run: states.append(run.state)],
        }
        jaxrl.train(algorithm, env="Pendulum-v1", config=config, state=cloned, **options, **QUIET)
        first = algorithm.from_clone(jax.random.key(0), cloned, config).params["actor"]
        waited, moved = (member(state, 0).params["actor"]["0"]["kernel"] for state in states)
        np.testing.assert_allclose(waited, first["0"]["kernel"], rtol=1e-6)
        assert not np.allclose(moved, waited)

    @pytest.mark.thorough
    def test_the_command_keeps_the_tuned_settings_but_takes_no_random_steps(self, tmp_path):
        random_episodes(PENDULUM, [20]).save(tmp_path / "data.npz")
        shared = ["--env", "Pendulum-v1", "--eval-episodes", "0", "--no-progress", "--out"]
        data = ["--data", f"{tmp_path}/data.npz", "--config.hidden", "8", "--steps", "2"]
        main(["train", "bc", *data, *shared, f"{tmp_path}/bc"])
        for steps in ("140", "150"):
            start = ["--state", f"{tmp_path}/bc", "--steps", steps]
            main(["train", "sac", *start, *shared, f"{tmp_path}/sac"])
        run, tuned = jaxrl.load(tmp_path / "sac"), jaxrl.algorithms.tuned(sac, "Pendulum-v1")
        assert (run.config.hidden, run.config.discount) == ((8,), tuned.config.discount)
        assert run.latest[0]["updates"] == 150 - tuned.config.batch_size + 1

    @pytest.mark.slow
    def test_sac_is_pulled_towards_the_clone_less_and_less(self):
        cloned, data = clone(PENDULUM)
        state = sac.from_clone(jax.random.key(0), cloned, TINY_SAC.replace(cloning_updates=10))
        moved = jax.tree.map(lambda x: x + 0.1, state.params["actor"])
        batch, noise = data.transitions, np.zeros((20, 1), np.float32)

        def loss(params, updates):
            return sac.actor_loss(params, state.replace(updates=jnp.int32(updates)), batch, noise)

        def unit_actions(params):
            policy = sac.policy(state.replace(params={"actor": params}))
            return policy.distribution((), jaxrl.TimeStep(batch.observation)).action / 2

        plain, (q, _) = loss(moved, 10**6)
        distance = np.square(unit_actions(moved) - unit_actions(state.params["actor"])).mean()
        pulls = [loss(moved, updates)[0] - plain for updates in (0, 10)]
        np.testing.assert_allclose(pulls, np.abs(q).mean() * distance * np.array([1, 0.1]), 1e-3)

    @pytest.mark.thorough
    def test_a_sweep_reaches_each_members_first_state(self):
        options = {"env": "Pendulum-v1", "state": clone(PENDULUM)[0], "config": TINY_PPO, **QUIET}
        options |= {"tuned": False, "adapt": False}
        run = jaxrl.train(ppo, sweep={"initial_std": [0.05, 0.1]}, steps=4, **options)
        np.testing.assert_allclose(np.exp(run.state.params["log_std"]), [[0.05], [0.1]], rtol=1e-5)
        with pytest.raises(ValueError, match=r"initial_std must be at most 0\.2"):
            jaxrl.train(ppo, sweep={"initial_std": [0.05, 0.5]}, steps=4, **options)

    def test_a_network_that_cannot_become_the_actor_is_refused(self):
        key, (cloned, _) = jax.random.key(0), clone(PENDULUM)
        with pytest.raises(ValueError, match="only bc's plain network"):
            sac.from_clone(key, cloned.replace(config=TINY_BC.replace(context=2)), TINY_SAC)
        with pytest.raises(ValueError, match=r"config\.memory must be left unset"):
            ppo.from_clone(key, cloned, TINY_PPO.replace(memory="gru"))
        with pytest.raises(TypeError, match="another algorithm's"):
            jaxrl.train(ppo, env="CartPole-v1", state=dqn.init(key, CARTPOLE, TINY))
        with pytest.raises(ValueError, match="state was made for"):
            jaxrl.train(ppo, env="CartPole-v1", state=cloned)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"calibrate": True}, "calibrate takes its numbers from data"),
        ({"reward_normalization": "std"}, "reward_normalization takes its numbers from data"),
        ({"reward_shift": -1, "n_step": 2, "discount": 1}, "needs a discount below 1"),
    ],
)
def test_settings_that_need_data_are_refused_in_an_env(changes, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.train(cql, env="Pendulum-v1", config=cql.Config(**changes), steps=9)


@pytest.mark.slow
def test_logged_dqn_goes_on_in_an_env_as_its_penalty_fades():
    config = TINY_LOGGED.replace(fade_steps=100, buffer_size=50)
    before = jaxrl.train(logged_dqn, data=DATA, config=config, steps=5, **QUIET).state
    after = jaxrl.train(logged_dqn, env="CartPole-v1", state=before, steps=200, **QUIET).state
    assert after.updates == 5 + 200 - 3
    assert_identical(after.preprocessor, before.preprocessor)
    faded = after.default_conservatism / before.default_conservatism
    np.testing.assert_allclose(faded, np.exp(-2), rtol=1e-4)
    with pytest.raises(ValueError, match=r"config=run.config.replace\(sarsa=False\)"):
        jaxrl.train(logged_dqn, env="CartPole-v1", config=config.replace(sarsa=True), steps=9)
