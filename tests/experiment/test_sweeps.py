"""Sweeps, members that fail, and comparing runs."""

import itertools
import json
import types

import gymnasium
import numpy as np
import pytest
import scipy
from scipy import stats

import jaxrl
from jaxrl.algorithms import bc, dqn, sac
from jaxrl.cli import main
from jaxrl.envs import TimeLimit
from jaxrl.experiment.history.history import History
from jaxrl.experiment.run import Result, Run
from tests.datasets import counter
from tests.experiment.test_train import train_spy
from tests.helpers import TINY, TINY_BC, TINY_SAC, assert_close, assert_identical, timeless, train
from tests.probes import Paying, spy

SWEEP = {"learning_rate": [0.01, 0.001], "discount": np.float32([0.9, 0.5, 0.1])}


@pytest.mark.slow
def test_each_member_trains_as_it_would_alone_and_all_compile_once(tmp_path, compilations):
    run = train(seed=3, seeds=2, sweep=SWEEP, out=tmp_path)
    assert compilations.count("jit(advance)") == 1
    assert run.members[3] == {"learning_rate": 0.01, "discount": 0.5, "seed": 4}
    assert run.state.updates.shape == (12,)
    compilations.clear()
    train(seeds=3, sweep={"discount": [0.3, 1], "target_period": [3, 5]})
    assert compilations == []

    alone = train(seed=4, config=TINY.replace(learning_rate=0.001, discount=0.5))
    for whole in (run, jaxrl.load(tmp_path)):
        picked = whole.select(learning_rate=0.001).select(discount=0.5, seed=4)
        assert (picked.config, picked.seeds, len(picked.history)) == (alone.config, [4], 2)
        assert_close((picked.state, picked.policy()), (alone.state, alone.policy()))
    frame = run.to_pandas().set_index(["config/learning_rate", "config/discount", "seed", "step"])
    loss = frame.loc[(0.001, 0.5, 4, 200), "training/train_loss_mean"]
    assert loss == pytest.approx(alone.latest[0]["training/train_loss_mean"], rel=1e-5)
    assert len(run.plot(path=tmp_path / "a.png").get_legend().texts) == 6

    with pytest.raises(ValueError, match=r"discount must be one of this run's, \[0.9, 0.5, 0.1\]"):
        run.select(discount=0.7)
    with pytest.raises(ValueError, match="sweep had the order"):
        train(seed=3, seeds=2, sweep=dict(reversed(SWEEP.items())), out=tmp_path)


@pytest.mark.slow
def test_sweeps_work_by_episodes_and_on_data():
    run = train_spy(steps=None, episodes=1, sweep={"scale": [1, 10]})
    assert [row["training/train_loss_mean"] for row in run.history] == [2, 20]
    options = {"data": counter(), "config": TINY_BC, "steps": 5, "progress": False}
    swept = jaxrl.train(bc, sweep={"learning_rate": [0.5, 0.001]}, **options)
    assert_close(swept.select(learning_rate=0.001).state, jaxrl.train(bc, **options).state)
    picky = types.SimpleNamespace(**vars(bc))
    picky.sampler = lambda config, data: bc.sampler(config, data.top(config.decay_to))
    with pytest.raises(ValueError, match="'decay_to', which changes the batches"):
        jaxrl.train(picky, sweep={"decay_to": [1, 0.3]}, **options)


def test_each_member_trains_and_plays_in_its_own_env(tmp_path):
    env = TimeLimit(Paying(), 2)
    points = [
        {"env.pay": 2, "env.first": 1, "scale": 1},
        {"env.pay": 5, "env.first": 7, "scale": 3},
    ]
    options = {"env": env, "sweep": points, "eval_every": 2, "seeds": 2}
    train_spy(steps=2, out=tmp_path, **options)
    run = jaxrl.load(tmp_path, algorithm=spy, env=env).resume(steps=4)
    for key in ("training/episode_return_mean", "evaluation/return_mean"):
        assert [row[key] for row in run.history] == [5, 5, 17, 17] * 2
    assert run.sweep == {"env.pay": [2, 5], "env.first": [1, 7], "scale": [1, 3]}
    assert (run.select(pay=5).env.env, run.select(scale=3).latest[1]["env/pay"]) == (
        Paying(5, 7),
        5,
    )
    with pytest.raises(ValueError, match=r"no member with env\.pay=5, scale=1"):
        run.select(pay=5, scale=1)
    with pytest.raises(ValueError, match=r"env\.pay is swept"):
        run.fork(env=TimeLimit(Paying(pay=3), 2), steps=6)
    elsewhere = train_spy(steps=2, eval_env=env, **options)
    assert [row["evaluation/return_mean"] for row in elsewhere.latest] == [2] * 4


class TestPrograms:
    """Sweeps over sizes and switches."""

    SWEEP = (("scale", [1, 10]), ("env.times", [1, 3]))

    def train(self, **options):
        defaults = {"env": TimeLimit(Paying(), 2), "sweep": dict(self.SWEEP), "eval_every": 2}
        return train_spy(**defaults | {"steps": 4} | options)

    @pytest.mark.slow
    def test_they_are_one_run_that_resumes_forks_and_compares(self, tmp_path):
        logged = []
        logger = types.SimpleNamespace(log=lambda *x: logged.append(x[2]), close=lambda: None)
        self.train(
            steps=2, out=tmp_path / "a", keep_best="evaluation/return_mean", loggers=[logger]
        )
        assert logged[-1] == "env.times=3,scale=10,seed=0"
        run = jaxrl.load(tmp_path / "a", algorithm=spy, env=TimeLimit(Paying(), 2)).resume(steps=4)
        np.testing.assert_equal(timeless(run.history), timeless(self.train().history))
        assert run.members[1] == {"env.times": 1, "scale": 10, "seed": 0}
        assert [row["evaluation/return_mean"] for row in run.latest] == [2, 2, 6, 6]
        assert [row["step"] for row in run.best.latest] == [2] * 4
        assert list(run.policies())[2] == "seed 0 with env.times=3, scale=1"
        assert run.select(scale=10).select(times=3).state.config.scale.tolist() == [10]
        assert jaxrl.compare(run)["env.times=3, scale=10"].value == 6
        assert len(run.plot().get_legend().texts) == len(run.to_pandas()) // 2 == 4
        with pytest.raises(ValueError, match=r"run\.select\(times=1\)\.state"):
            _ = run.state

        run.fork(env=TimeLimit(Paying(pay=2), 2), steps=6, out=tmp_path / "b")
        fork = jaxrl.load(tmp_path / "b")
        assert [row["evaluation/return_mean"] for row in fork.latest] == [4, 4, 12, 12]
        assert (run.steps, fork.steps) == (4, 6)
        for other in ({"env.times": [1, 2]}, {"scale": [1]}):
            with pytest.raises(ValueError, match=r"choose another out, since .* holds a sweep"):
                self.train(sweep=other, out=tmp_path / "a")

    @pytest.mark.slow
    def test_a_fork_with_a_whole_config_leaves_each_program_its_own_switch(self):
        run = train(sweep={"double": [True, False]}, steps=20, eval_episodes=0)
        fork = run.fork(config=run.config.replace(discount=0.5), steps=40)
        for double in (True, False):
            assert fork.select(double=double).config == TINY.replace(double=double, discount=0.5)
        with pytest.raises(ValueError, match="double is swept"):
            run.fork(config=run.config.replace(double=False), steps=40)

    @pytest.mark.slow
    def test_an_interrupted_one_goes_on_with_the_programs_that_had_not_begun(self):
        def interrupt(run):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt) as stopped:
            self.train(callbacks=[interrupt])
        assert (len(stopped.value.run.members), stopped.value.run.steps) == (2, 2)
        resumed = stopped.value.run.resume(callbacks=[])
        np.testing.assert_equal(timeless(resumed.history), timeless(self.train().history))

    @pytest.mark.slow
    def test_from_a_shell(self, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        flags = "--config.batch-size 4 --config.buffer-size 50 --no-tuned --no-adapt --steps 20"
        sweep = "--sweep hidden=(8,),(4,4) env.max-episode-steps=3,5 --paired"
        main(f"train dqn --env CartPole-v1 --out run {flags} {sweep}".split())
        wide = jaxrl.load("run").select(hidden=(4, 4))
        config = dqn.Config(hidden=(4, 4), batch_size=4, buffer_size=50)
        short = jaxrl.envs.make("CartPole-v1", max_episode_steps=5)
        assert_identical(wide.state, train(env=short, config=config, steps=20).state)
        capsys.readouterr()
        main(["evaluate", "run", "--json"])
        assert [own["return_mean"] for own in json.loads(capsys.readouterr().out)["members"]] == [
            3,
            5,
        ]
        main(["collect", "run", "--select", "hidden=(4, 4)", "--episodes", "2", "--out", "data"])
        assert jaxrl.data.load("data").lengths.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": {"learning_rat": [1]}}, "did you mean 'learning_rate'"),
        ({"sweep": {"batch_size": [4, 0]}}, "batch_size must be at least 1"),
        ({"sweep": {"optimizer": [print]}}, "takes numbers, sizes and switches"),
        ({"sweep": {"discount": 0.9}}, "must be a list of values"),
        ({"sweep": {"discount": []}}, "must be a list of values"),
        ({"sweep": {"discount": [0.5, 0.5]}}, "has discount=0.5 twice"),
        ({"sweep": [{"discount": 0.5}, {"decay_to": 1}]}, "give each the same settings"),
        ({"sweep": {"env.gravty": [1, 2]}}, "did you mean 'gravity'"),
        ({"sweep": {"env.max_episode_steps": [1, 0]}}, "must be at least 1"),
        (
            {
                "sweep": {"env.gravity": [1, 2]},
                "env": jaxrl.envs.randomize("CartPole-v1", gravity=lambda key: 5.0),
            },
            "draws its gravity for each episode",
        ),
        ({"sweep": {"env.g": [1, 2]}, "env": "Taxi-v4"}, "only a JAX env's"),
        ({"sweep": {"discount": [0.5, 2]}}, "discount must be at most 1"),
        ({"stpes": 5}, "train has no setting 'stpes'; did you mean 'steps'"),
        ({"keep_best": "evaluation/retrun_mean"}, "did you mean 'evaluation/return_mean'"),
        ({"devices": 2}, "devices must list"),
        ({"loggers": [print]}, "each of loggers must have"),
        (
            {"config": TINY.replace(buffer_size=2**30), "seeds": 1000},
            r"needs 120,259,08\d,\d+,\d+ bytes .* config.buffer_size",  # 2 × 14 floats a row.
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_compile_and_write_nothing(options, message, tmp_path, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        train(out=tmp_path / "run", **options)
    assert (compilations, list(tmp_path.iterdir())) == ([], [])


def test_a_mistyped_setting_suggests_the_nearest():
    for make in (dqn.Config, TINY.replace):
        with pytest.raises(TypeError, match=r"no setting 'gama'$"):
            make(gama=1)
        with pytest.raises(TypeError, match="did you mean 'batch_size'"):
            make(batchsize=1)


class Fussy(gymnasium.Wrapper):
    def step(self, action):
        assert np.isfinite(action).all()
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Pendulum-v1", lambda: Fussy(gymnasium.make("Pendulum-v1"))])
def test_a_member_that_diverges_is_named_and_the_others_go_on(env):
    options = {"env": env, "config": TINY_SAC, "steps": 20, "eval_every": 10, "progress": False}
    options |= {"eval_episodes": 1, "evaluators": {"alpha": lambda state, key: 1}}
    with pytest.warns(RuntimeWarning, match=r"seed 0 with learning_rate=1e\+30 diverged.* step 10"):
        run = jaxrl.train(sac, sweep={"learning_rate": [1e30, 0.001]}, **options)
    assert run.failed == [{"learning_rate": 1e30, "seed": 0, "step": 10}]
    assert "seed 0 with learning_rate=1e+30 failed by step 10" in repr(run)
    for key in ("evaluation/return_mean", "evaluation/alpha"):
        assert np.isnan([row[key] for row in run.latest]).tolist() == [True, False]
    assert run.select(learning_rate=0.001).state.updates.tolist() == [17]
    assert "1 failed" in run.plot().get_title()


def test_a_run_ends_when_all_its_members_have_diverged():
    with pytest.warns(RuntimeWarning, match="diverged"):
        assert train(config=TINY.replace(learning_rate=1e30)).steps == 100


class TestKeepBest:
    @staticmethod
    def train(**options):
        def hill(state, key):
            return -abs(state.updates - state.config.scale)

        defaults = {"sweep": {"scale": [4, 10]}, "eval_every": 2, "evaluators": {"hill": hill}}
        return train_spy(**defaults | {"keep_best": "max:evaluation/hill"} | options)

    def test_each_member_keeps_its_own_through_pruning_and_resuming(self, tmp_path):
        self.train(steps=6, out=tmp_path, checkpoint_every=1)
        resumed = self.train(out=tmp_path, checkpoint_every=1)
        loaded = jaxrl.load(tmp_path, algorithm=resumed.algorithm, env=resumed.env)
        for run in (self.train(), resumed, loaded):
            assert run.best.state.updates.tolist() == [4, 10]
            assert [row["step"] for row in run.best.latest] == [4, 10]
            assert run.select(scale=10).best.state.updates.tolist() == [10]
            assert run.state.updates.tolist() == [12, 12]
        assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["24"]
        with pytest.raises(
            ValueError, match="keep_best was 'max:evaluation/hill', and is now None"
        ):
            self.train(out=tmp_path, keep_best=None)

    @pytest.mark.parametrize(
        ("rule", "steps"),
        [
            ("min:evaluation/hill", [12, 2]),
            ("training/train_loss_mean", [2, 2]),
            ("max:training/train_loss_mean", [12, 12]),
        ],
    )
    def test_the_direction(self, rule, steps):
        assert self.train(keep_best=rule).best.state.updates.tolist() == steps

    def test_a_typo_that_only_an_evaluation_shows_loses_nothing(self, tmp_path):
        with pytest.raises(ValueError, match="did you mean 'evaluation/hill'"):
            self.train(keep_best="max:evaluation/hil", out=tmp_path)
        resumed, whole = self.train(out=tmp_path), self.train()
        np.testing.assert_equal(timeless(resumed.history), timeless(whole.history))
        assert_identical(resumed.best.state, whole.best.state)


def made_up(scores, env="A", first=0):
    """A run whose seeds end on these scores, after half of them. NaN has diverged."""
    settings = {"algorithm": {"name": "x"}, "env": {"name": env}, "budget": "step", "sweep": {}}
    settings |= {"seeds": list(range(first, first + len(scores))), "config": {}}
    run = Run(Result(history=History.of(settings, [])))
    for step, (seed, score) in itertools.product((5, 10), enumerate(scores, first)):
        row = {"step": step, "seed": seed, "diverged": int(np.isnan(score))}
        run.history.append(row | {"evaluation/return_mean": score * step / 10})
    return run


class TestCompare:
    def test_it_agrees_with_scipy(self, tmp_path):
        a, b = np.random.default_rng(0).normal([[0], [50]], [[1], [10]], (2, 10))
        found = jaxrl.compare(
            {"ours": [made_up(a[:4]), made_up(a[4:], first=4), made_up(b, "B")]},
            normalize={"A": (0, 1), "B": (0, 10)},
            resamples=20_000,
        )

        def pooled(*tasks, axis):
            return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

        seed = {"random_state" if scipy.__version__.startswith("1.14") else "rng": 0}
        expected = stats.bootstrap((a, b / 10), pooled, method="percentile", **seed)
        own = found["ours"]
        assert own.value == pytest.approx(pooled(a, b / 10, axis=0))
        assert (own.low, own.high) == pytest.approx(expected.confidence_interval, abs=0.02)
        assert found.to_pandas().loc["ours", ["seeds", "steps"]].tolist() == [20, 10]
        curve = found.plot(path=tmp_path / "a.pdf")[0].lines[0]
        np.testing.assert_allclose(curve.get_xydata(), [[5, own.value / 2], [10, own.value]])

    def test_a_failed_seed_counts_as_the_worst_and_one_seed_has_no_interval(self):
        found = jaxrl.compare({"shaky": made_up([9, np.nan, 8]), "one": made_up([2])})
        assert (found["shaky"].value, found["shaky"].failed) == ((9 + 1 + 8) / 3, 1)
        assert "A failed seed counts as the worst" in str(found)
        assert np.isnan(found["one"].low)

    def test_an_envs_variants_have_names_and_plain_scores_fit_beside_runs(self):
        ours = {"light": made_up([1, 3]), "heavy": made_up([10, 40])}
        scales = {"light": (0, 2), "heavy": (0, 10)}
        found = jaxrl.compare({"a": ours, "b": {"heavy": [20], "light": [0]}}, normalize=scales)
        assert found.aggregates["a"]["mean"].value == 1.75
        assert found.improvement("a", "b").value == 0.75
        assert len(found.plot()[0].lines) == 1

    def test_a_sweep_gets_a_label_for_each_value(self):
        found = jaxrl.compare(train_spy(sweep={"scale": [1, 2]}), "training/train_loss_mean")
        assert {label: own.value for label, own in found.items()} == {"scale=1": 12, "scale=2": 24}

    @pytest.mark.parametrize(
        ("runs", "options", "message"),
        [
            ([made_up([1])], {}, "runs must map labels"),
            ({"a": [made_up([1]), made_up([1, 2])]}, {}, "has seed 0 twice"),
            ({"a": "runs/a"}, {}, r"runs\['a'\] must be a Run"),
            ({"a": made_up([1]), "b": made_up([1], "B")}, {}, r"runs\['a'\] has no run in B"),
            ({"a": [made_up([1]), made_up([1], "B")]}, {}, r"normalize\['A'\] must be"),
            ({"a": made_up([1])}, {"metric": "evaluation/return"}, "did you mean"),
        ],
    )
    def test_what_does_not_compare_is_refused(self, runs, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            jaxrl.compare(runs, **options)
