"""`jaxrl.tune`, on a stand-in whose score is a known function of the settings that it has had."""

import itertools
import json
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import optuna
import pytest
from flax import struct

import jaxrl
from jaxrl import Box, Spec, TimeStep
from jaxrl.algorithms import BUILT_IN, bc, ppo, search_space
from jaxrl.cli import main
from jaxrl.experiment.search import stages
from tests.algorithms.test_cost_limit import Toll
from tests.datasets import counter
from tests.helpers import TINY_BC, assert_identical
from tests.probes import Spy


class Echo(jaxrl.Settings):
    """One step, which pays the action."""

    spec = Spec(Box(0, 1, (1,)), Box(-1000, 1000, (1,)))

    def reset(self, key):
        return (), TimeStep(jnp.ones(1))

    def step(self, key, state, action):
        return (), TimeStep(jnp.ones(1), action[0], True)


class Climber(Spy):
    """Each update adds `gain(learning_rate)` to its score, which starts at its seed's luck."""

    class Config(jaxrl.Settings):
        learning_rate: float = jaxrl.setting(1e-4, "Best at 0.001.", low=0)
        bonus: float = 0.0
        double: bool = jaxrl.static(default=False)
        buffer_size: int = jaxrl.static(default=4)
        batch_size: int = jaxrl.static(default=1)

    class State(struct.PyTreeNode):
        config: "Climber.Config"
        action: jax.Array

    observe = None

    def init(self, key, spec, config):
        return self.State(config, config.bonus + jax.random.uniform(key, (1,)))

    def update(self, state, batch):
        step = gain(state.config.learning_rate) * (1 + state.config.double)
        return state.replace(action=state.action + step), {"loss": -step}

    def policy(self, state, *, explore=False):
        return self.Constant(state.action)


def gain(rate):
    return jnp.where(rate > 0.5, jnp.nan, 2 - jnp.log10(rate * 1000) ** 2)


climber, echo = Climber(), Echo()


def tune(**options):
    defaults = {"env": echo, "steps": 16, "candidates": 8, "seeds": 2, "eval_episodes": 1}
    return jaxrl.tune(climber, **defaults | {"progress": False} | options)


def luck(seeds, first):
    options = {"steps": 1, "warmup": 2, "eval_episodes": 0, "progress": False}
    with pytest.warns(RuntimeWarning, match="before its first update"):
        run = jaxrl.train(climber, env=echo, seed=first, seeds=seeds, **options)
    return np.asarray(run.state.action[:, 0])


def test_halving_goes_on_with_the_better_half_in_one_program_and_reports_fresh_seeds(compilations):
    found = tune()
    assert compilations.count("jit(advance)") == 1
    trials = found.to_pandas()
    assert trials.step.tolist() == [4] * 8 + [8] * 4 + [16] * 2
    assert trials.learning_rate[0] == 1e-4
    gains = np.asarray(gain(trials.learning_rate.to_numpy()))
    np.testing.assert_allclose(trials.score, luck(1, 0) + gains * (trials.step - 1), rtol=1e-5)
    order = np.argsort(-gains[:8]).tolist()
    assert trials.candidate[8:].tolist() == order[:4] + order[:2]
    assert found.settings == {"learning_rate": trials.learning_rate[order[0]]}
    assert (found.run.seeds, found.config.learning_rate) == (
        [1, 2],
        found.settings["learning_rate"],
    )
    assert found.score.value == pytest.approx(luck(2, 1).mean() + 16 * gains.max(), rel=1e-5)
    assert "best of 8 candidates" in repr(found)


@pytest.mark.slow
def test_a_population_copies_weights_and_its_winner_is_repeated_as_a_schedule():
    found = tune(method="population", candidates=4, space={"learning_rate": (1e-6, 1e-3)})
    trials = found.to_pandas().set_index(["step", "candidate"]).sort_index()
    for step in range(4, 17, 2):
        before, now = trials.loc[step - 2], trials.loc[step]
        (copy,) = now.dropna(subset="parent").itertuples()
        assert (copy.Index, copy.parent) == (before.score.idxmin(), before.score.idxmax())
        was = before.learning_rate[copy.parent]
        assert min(abs(copy.learning_rate / min(was * x, 1e-3) - 1) for x in (0.8, 1.25)) < 1e-6
    assert len(found.options["schedules"]["learning_rate"]) > 2
    again = jaxrl.train(climber, env=echo, steps=16, eval_every=2, progress=False, **found.options)
    last_two = np.mean([row["evaluation/return_mean"] for row in again.history[-2:]])
    assert last_two == trials.loc[16].score.max()


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("method", ["halving", "population"])
def test_it_resumes_exactly_from_any_stage_and_keeps_only_the_winner(method, tmp_path, monkeypatch):
    options = {"method": method, "candidates": 8 if method == "halving" else 2}
    whole, launch, calls = tune(**options), stages.launch, []

    def stopping(*arguments):
        run = launch(*arguments)
        calls.append(run)
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt
        return run

    monkeypatch.setattr(stages, "launch", stopping)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            tune(out=tmp_path, **options)
    resumed = tune(out=tmp_path, **options)
    assert (resumed.trials, resumed.options) == (whole.trials, whole.options)
    assert_identical(resumed.run.state, whole.run.state)
    assert list((tmp_path / "stages").iterdir()) == []
    with pytest.raises(ValueError, match=r"holds a search with other settings:\s+search.steps was"):
        tune(out=tmp_path, steps=24, **options)
    with pytest.raises(ValueError, match="holds a search of several runs"):
        jaxrl.load(tmp_path)


@pytest.mark.slow
def test_switches_few_choices_a_cost_and_candidates_that_diverge():
    space = {"double": [False, True], "learning_rate": [0.001, 1.0]}
    sampler = optuna.samplers.RandomSampler(seed=0)
    found = tune(space=space, sampler=sampler, metric="training/train_loss_mean")
    assert found.settings == {"double": True, "learning_rate": 0.001}
    first = found.to_pandas().query("step <= 4")
    assert (len(first), first.score.isna().sum(), found.score.value) == (5, 2, -4)


def test_a_mistyped_metric_frees_the_folder_and_one_that_is_not_in_every_row_serves(tmp_path):
    with pytest.raises(ValueError, match=r"metric is 'evaluation/odds'.* mean 'evaluation/odd'"):
        tune(metric="max:evaluation/odds", evaluators={"odd": lambda *_: 0}, out=tmp_path)
    rows = itertools.count()

    def odd(state, key):  # Two candidates train together.
        return state.action[0] if next(rows) % 4 < 2 else np.nan

    found = tune(metric="max:evaluation/odd", evaluators={"odd": odd}, out=tmp_path)
    assert found.to_pandas().score.notna().all()


def test_a_search_by_the_return_alone_is_refused_under_a_cost_limit():
    with pytest.raises(ValueError, match="give a metric that weighs both"):
        jaxrl.tune(ppo, env=Toll(), config={"cost_limit": 1, "cost_key": "toll"}, steps=100)


@pytest.mark.slow
def test_on_data():
    options = {"data": counter(), "config": TINY_BC, "held_out": 0.5, "steps": 8, "seeds": 2}
    found = jaxrl.tune(bc, metric="evaluation/held_out_loss", candidates=8, **options)
    last = [own for own in found.trials if own["step"] == 8]
    assert found.settings.items() < min(last, key=lambda own: own["score"]).items()
    assert found.run.state.updates.tolist() == [8, 8]


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_algorithm_has_a_space_that_its_config_allows(name):
    space = search_space(BUILT_IN[name])
    assert len(space) > 1
    for setting, values in space.items():
        for value in values:
            assert getattr(BUILT_IN[name].Config(**{setting: value}), setting) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"lr": (0.1, 1)}}, "did you mean 'learning_rate'"),
        ({"space": {"learning_rate": (1, 0.1)}}, "the most of .* must be above 1"),
        ({"space": {"learning_rate": (-1.0, 1)}}, "learning_rate must be at least 0"),
        ({"space": {"learning_rate": 0.1}}, "a tuple of the least and the most"),
        ({"space": {"env.pay": (1, 2)}}, "takes settings of the config"),
        ({"space": {"double": [True]}, "method": "population"}, "can only perturb numbers"),
        ({"space": {"bonus": (0.0, 1)}, "method": "population"}, "read only as a run begins"),
        ({"sweep": {"bonus": [1]}}, "tune has no setting 'sweep'"),
        ({"steps": None}, "steps is needed"),
        ({"eval_episodes": 0}, "give a metric"),
        ({"metric": "evaluation/cost"}, "may be best high or low"),
        ({"sampler": "tpe"}, "one of optuna.samplers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_compile_and_write_nothing(options, message, tmp_path, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        tune(out=tmp_path / "search", **options)
    assert (compilations, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.slow
def test_the_command_prints_flags_that_train_as_its_winner_did(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    task = "ppo --env CartPole-v1 --steps 64 --no-tuned --num-envs 1 --seeds 2 --config.hidden 8"
    task += " --config.rollout-steps 4 --config.epochs 1 --config.minibatches 1 --no-quick-start"
    space = "--space learning-rate=1e-3:1e-1 discount=0.5,0.9 --method population --candidates 2"
    main(shlex.split(f"tune {task} {space} --out search --json"))
    printed = json.loads(capsys.readouterr().out)
    main(shlex.split(f"train {task} --seed 1 --out again {printed['flags']}"))
    assert_identical(jaxrl.load("again").state, jaxrl.load("search/winner").state)
