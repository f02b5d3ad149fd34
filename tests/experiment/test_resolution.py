"""Settings resolve in layers, so that giving one changes that one and no other."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import cli
from jaxrl.algorithms import BUILT_IN, dqn, logged_dqn, ppo, pqn, rainbow, sac, td3, tuned
from jaxrl.algorithms.tuning import tables
from jaxrl.envs import TimeLimit
from jaxrl.networks import MLP
from tests.datasets import lengths_for, random_episodes
from tests.helpers import ONLY_DISCRETE, TINY, TINY_TD3, assert_identical, member, train
from tests.probes import Grid


def differences(a, b):
    names = (field.name for field in dataclasses.fields(a))
    return {name: getattr(b, name) for name in names if getattr(a, name) != getattr(b, name)}


GRID = TimeLimit(Grid(), 5)
WAYS = {
    "an empty config": (ppo.Config(), {}),
    "one setting": (ppo.Config(discount=0.9), {"discount": 0.9}),
    "a dict": ({"discount": 0.9}, {"discount": 0.9}),
    "replace": (ppo.Config().replace(discount=0.9), {"discount": 0.9}),
    "dataclasses.replace": (dataclasses.replace(ppo.Config(), discount=0.9), {"discount": 0.9}),
    "a default, on purpose": (ppo.Config(convolutions=None), {"convolutions": None}),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_grid_keeps_its_convolution_and_its_codes_whatever_is_given(chosen, way):
    (config, expected), plain = WAYS[way], chosen(ppo, env=GRID).config
    assert plain.convolutions == ((8, 3, 1),)
    found = chosen(ppo, env=GRID, config=config).config
    assert differences(plain, found) == expected
    codes = np.full((7, 7, 3), 9, np.uint8)
    inputs = jaxrl.algorithms.parts.Preprocessor.of(GRID.spec, found)(codes)
    assert (inputs.dtype, inputs.max()) == (np.float32, 9)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_algorithm_convolves_a_grid(chosen, name):
    algorithm = BUILT_IN[name]
    env = GRID if name in ONLY_DISCRETE else TimeLimit(Grid(jaxrl.Box(-1, 1, (1,))), 5)
    source = {"env": env}
    if not hasattr(algorithm, "buffer"):
        data = random_episodes(env.spec, lengths_for(name, [4, 4]))
        source = {
            "data": dict.fromkeys(algorithm.DATASETS, data)
            if hasattr(algorithm, "DATASETS")
            else data
        }
    setup = chosen(algorithm, config=algorithm.Config(learning_rate=0.1), **source)
    state = jax.eval_shape(algorithm.init, jax.random.key(0), env.spec, setup.config)
    assert (3, 3, 3, 8) in [x.shape for x in jax.tree.leaves(state.params)]
    assert setup.notes[0] == "Chosen for these spaces: convolutions=((8, 3, 1),), encoder_width=64."


@pytest.mark.parametrize(
    ("algorithm", "env", "own", "name"),
    [
        (ppo, GRID, "actor", "convolutions"),
        (ppo, "jaxrl/Cue-v0", "actor", "memory"),
        (dqn, "MountainCar-v0", "network", "scale_observations"),
    ],
)
def test_nothing_is_chosen_that_changes_the_inputs_of_ones_own_network(
    chosen, algorithm, env, own, name
):
    assert getattr(chosen(algorithm, env=env).config, name)
    setup = chosen(algorithm, env=env, config={own: MLP((), 3)})
    assert not getattr(setup.config, name)
    assert re.match(f"Left out.*{name}", setup.notes[-1])


def test_a_tuned_setting_can_be_put_back_to_its_default_in_any_way(chosen):
    config = tuned(dqn, "CartPole-v1").config
    for own in (config.replace(n_step=1), dataclasses.replace(config, n_step=1)):
        assert differences(config, chosen(dqn, env="CartPole-v1", config=own).config) == {
            "n_step": 1
        }


def test_a_flag_leaves_a_team_its_ids_and_a_table_may_share_the_weights(chosen):
    pytest.importorskip("mpe2")
    found = chosen("ppo --env mpe2.simple_adversary_v3:parallel_env --config.discount 0.9").config
    assert (found.agent_weights, found.discount) == ("with_id", 0.9)
    spread = chosen("ppo --env mpe2.simple_spread_v4:parallel_env --config.discount 0.8")
    assert (spread.config.agent_weights, spread.num_envs) == ("shared", 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "config"), [(rainbow, None), (dqn, dqn.Config(learning_rate=1e-4))]
)
def test_an_atari_game_is_preprocessed_for_any_algorithm_and_config(chosen, algorithm, config):
    pytest.importorskip("ale_py")
    setup = chosen(algorithm, env="ALE/Pong-v5", config=config)
    assert setup.described["env"]["name"] == "Atari/Pong-v5"
    assert setup.described["env"]["spaces"]["observation"]["shape"] == [4, 84, 84]
    assert setup.config.frame_stack == 4


def test_a_tuned_config_that_is_passed_is_the_same_as_none(chosen):
    config = tuned(ppo, "CartPole-v1").config
    for steps in (None, 5_000_000):
        given, plain = (
            chosen(ppo, env="CartPole-v1", config=x, steps=steps) for x in (config, None)
        )
        assert (given.config, given.num_envs, given.tuned_steps) == (plain.config, 16, 100_000)


@pytest.mark.parametrize(
    "options",
    [{"steps": 5_000_000}, {"steps": 20_000}, {"num_envs": 1}, {"config": {"rollout_steps": 256}}],
    ids=str,
)
def test_ppos_rate_decays_over_the_real_budget(chosen, options):
    setup = chosen(ppo, env="CartPole-v1", **options)
    updates = options.get("steps", 100_000) / (setup.num_envs * setup.config.rollout_steps)
    assert setup.config.decay_updates == pytest.approx(updates, rel=0.01, abs=1)


@pytest.mark.parametrize("num_envs", [1, 4, 16, 64])
def test_dqn_makes_as_many_updates_with_any_number_of_envs(chosen, num_envs):
    setup = chosen(dqn, env="CartPole-v1", num_envs=num_envs)
    loop = setup.described["loop"]
    rounds = (100_000 - loop["warmup"]) / num_envs / loop["update_every"]
    assert rounds * loop["num_updates"] == setup.config.decay_updates == 12_375


def test_exploration_and_the_warm_up_follow_the_budget_unless_they_are_given(chosen):
    short = chosen(dqn, env="CartPole-v1", steps=5000)
    assert (short.config.epsilon_steps, short.described["loop"]["warmup"]) == (400, 500)
    config = dqn.Config(epsilon_steps=8000, decay_updates=None)
    own = chosen(dqn, env="CartPole-v1", steps=5000, config=config, warmup=1000)
    assert differences(short.config, own.config) == {"epsilon_steps": 8000, "decay_updates": None}
    assert own.described["loop"]["warmup"] == 1000


def test_every_table_is_unchanged_at_its_own_budget(chosen):
    for algorithm, table in tables.ALL:
        for id in filter(jaxrl.envs.registry.BUILT_IN.__contains__, table):
            setup, preset = chosen(algorithm, env=id), tuned(algorithm, id)
            assert setup.config == preset.config
            assert setup.described["loop"].items() >= preset.loop.items()


def test_a_runs_own_config_is_whole_and_tuning_can_be_turned_off(chosen):
    plain = chosen(dqn, env="CartPole-v1", tuned=False, adapt=False)
    assert (plain.config, plain.notes, plain.tuned_steps) == (dqn.Config(), [], None)
    again = chosen(dqn, env="CartPole-v1", config=plain.config.replace(discount=0.5)).config
    assert differences(plain.config, again) == {"discount": 0.5}


def test_flags_change_the_tuned_settings_one_by_one(chosen):
    flags = "--config.hidden 8 4 --config.loss=huber --config.no-double --config.decay-updates None"
    found = chosen(f"dqn --env=MountainCar-v0 {flags} --config.epsilon-hold 1").config
    changes = {"hidden": (8, 4), "loss": "huber", "double": False, "decay_updates": None}
    assert differences(tuned(dqn, "MountainCar-v0").config, found) == changes | {"epsilon_hold": 1}


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("jaxrl/BitFlipping-v0 --config.hindsight None", "hindsight", None),
        ("CartPole-v1 --config.replay none", "n_step", 1),
        ("CartPole-v1 --config.buffer-size 350 --num-envs 100", "n_step", 3),
        ("CartPole-v1 --num-envs 10000", "buffer_size", 200_000),
    ],
)
def test_a_tuned_setting_gives_way(chosen, flags, name, value):
    assert getattr(chosen(f"dqn --env {flags}").config, name) == value


def test_a_run_says_what_was_chosen_and_what_had_to_be_left_out(chosen):
    used, left_out = chosen(
        dqn, env="CartPole-v1", config={"replay": "none", "batch_size": 8}
    ).notes
    assert re.match(
        "Using the tuned settings for CartPole-v1: warmup=1000, .*target_period=25", used
    )
    assert " n_step" not in used
    assert "batch_size" not in used
    assert left_out.endswith("your settings: n_step.")


def test_one_setting_changes_only_that_in_a_trained_states_config(chosen):
    state = dqn.init(jax.random.key(0), jaxrl.envs.make("CartPole-v1").spec, TINY)
    found = chosen(dqn, env="CartPole-v1", state=state, config=dqn.Config(discount=0.5)).config
    assert differences(TINY, found) == {"discount": 0.5}


@pytest.mark.slow
def test_a_resumed_run_keeps_what_was_chosen_and_needs_again_what_was_given(tmp_path, capsys):
    config = dqn.Config(network=MLP((8,), 2), batch_size=4, discount=0.5)
    run = functools.partial(train, tuned=True, out=tmp_path, eval_episodes=0)
    first = run(config=config, steps=200)
    assert run(config=config, steps=400).config == first.config != config
    assert jaxrl.load(tmp_path, config=config).resume(steps=500).config == first.config
    assert "keeps the schedules of its first budget" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"config.discount was 0.5, and is now 0.99"):
        run(config=dqn.Config(network=config.network, batch_size=4), steps=600)


@pytest.mark.slow
def test_td3_standardises_online_unless_its_statistics_are_a_datasets():
    options = {
        "env": "Pendulum-v1",
        "config": TINY_TD3,
        "tuned": False,
        "adapt": False,
        "progress": False,
    }
    options |= {"steps": 40, "eval_episodes": 0}
    loop = jaxrl.loops.Online(td3, "Pendulum-v1")
    carry = loop.init(jax.random.key(0), td3.init(jax.random.key(0), loop.env.spec, TINY_TD3))
    carry = loop.run(carry, 40)[0]
    assert carry.state.preprocessor.batches == carry.state.updates == 37

    fitted = td3.prepare(carry.state, random_episodes(loop.env.spec, [9]))
    after = jaxrl.train(td3, state=fitted, **options).state
    assert_identical(member(after.preprocessor.normalizer, 0), fitted.preprocessor.normalizer)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppo.Config(gamma=0.9), "did you mean 'discount'"),
        (lambda: ppo.Config(n_steps=9), "did you mean 'rollout_steps'"),
        (lambda: sac.Config(ent_coef=0.1), "did you mean 'temperature'"),
        (lambda: sac.Config(learning_starts=9), r"train\(..., warmup=...\)"),
        (lambda: pqn.Config(reward_scale=10), "did you mean 'reward_divisor'"),
        (lambda: logged_dqn.Config(temperature=1), "did you mean 'policy_temperature'"),
        (lambda: jaxrl.train(ppo, learning_rate=0.1), r"config=Config\(learning_rate=...\)"),
        (lambda: jaxrl.train(ppo, gamma=0.1), r"config=Config\(discount=...\)"),
        (lambda: jaxrl.train(ppo, total_timesteps=9), "did you mean 'steps'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_librarys_word_is_answered_with_ours(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        ("--gamma", "--config.discount"),
        ("--config.gamma", "--config.discount"),
        ("--learning-rate", "--config.learning-rate"),
        ("--total-timesteps", "--steps"),
    ],
)
def test_so_is_its_flag(flag, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "ppo", "--env", "CartPole-v1", flag, "1"])
    assert f"did you mean {meant}?" in capsys.readouterr().err
