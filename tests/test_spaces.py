"""Actions with parts, against PyTorch's distributions and through the whole product."""

import itertools
import pathlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import jaxrl
from jaxrl import Box, Discrete, Hybrid, MultiDiscrete, Spec, TimeStep
from jaxrl.algorithms import bc, dqn, iql, ppo, sac
from jaxrl.algorithms.parts import inputs
from jaxrl.data import Episodes, load
from jaxrl.testing import check_algorithm
from tests.datasets import assert_same
from tests.helpers import TINY, TINY_BC, TINY_PPO

DIALS = MultiDiscrete([3, 2, 4], start=[0, -1, 5])
MIXED = Hybrid({"turn": Box(-2, 4, (2,)), "gear": (Discrete(3, start=1), DIALS)})
GIVEN = {
    "multi": spaces.MultiDiscrete([[3, 2], [2, 4]], start=[[0, -1], [5, 0]]),
    "binary": spaces.MultiBinary(3),
    "integers": spaces.Box(-1, 2, (2,), np.int16),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=4)]),
    "dict": spaces.Dict(turn=spaces.Box(-2, 4, (2,)), gear=spaces.MultiDiscrete([3, 2])),
}
QUICK = {"steps": 8, "eval_every": 8, "eval_episodes": 1, "progress": False}


class Strict(gymnasium.Env):
    """Three steps. It refuses an action outside its space, or against any `mask` of `dict`'s."""

    observation_space = spaces.Dict(seen=spaces.MultiDiscrete([4, 2]), mission=spaces.Text(5))

    def __init__(self, name, mask=None):
        self.action_space, self.mask = GIVEN[name], mask

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.shown()

    def step(self, action):
        assert action in self.action_space
        assert self.mask is None or action["gear"].tolist() == [2, 0]
        self.steps += 1
        seen, info = self.shown()
        return seen, 1.0, self.steps == 3, False, info

    def shown(self):
        info = {} if self.mask is None else {"action_mask": self.mask}
        return {"seen": np.array([self.steps, 1]), "mission": "go"}, info


class Steering(jaxrl.Settings):
    spec = Spec(DIALS, MIXED, masked=True)

    def reset(self, key):
        return jnp.int32(0), self.show(jnp.int32(0))

    def step(self, key, state, action):
        reward = action["turn"].sum() + action["gear"][0]
        return state + 1, self.show(state + 1).replace(reward=reward, terminated=state == 2)

    def show(self, state):
        mask = {"gear": (jnp.arange(3) != state % 3, None)}
        return TimeStep(jnp.array([state % 3, 0, 5]), mask=mask)


def test_packing():
    action = {"turn": [0.5, -1], "gear": [3, np.array([2, -1, 8])]}
    vector = MIXED.pack(action)
    assert vector.tolist() == [3, 2, -1, 8, 0.5, -1]
    np.testing.assert_equal(MIXED.unpack(vector), action | {"gear": tuple(action["gear"])})
    with pytest.raises(ValueError, match=r"action\['turn'\] has shape \(1,\), expected \(2,\)"):
        MIXED.pack(action | {"turn": [1]})
    with pytest.raises(ValueError, match="action has no part 'gear'"):
        MIXED.pack({"turn": [0, 0]})


def test_a_network_sees_each_integer_one_hot():
    seen = inputs(Spec(DIALS, Discrete(2)), np.array([2, -1, 6]))
    assert seen.tolist() == [[0, 0, 1, 1, 0, 0, 1, 0, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("is_masked", [False, True])
def test_likelihood_entropy_and_cloning_are_pytorchs(is_masked):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    outputs, log_std = np.float32(rng.normal(size=(7, 14))), np.float32([-0.5, 0.3])
    index = np.stack([rng.integers(n, size=7) for n in (3, 3, 2, 4)], axis=1)
    turn, firsts = np.float32(rng.uniform(-1, 3, (7, 2))), np.array([0, 3, 6, 8, 12])
    action = MIXED.pack({"turn": turn, "gear": (index[:, 0] + 1, index[:, 1:] + [0, -1, 5])})
    mask = rng.random((7, 12)) < (0.5 if is_masked else 1)
    mask[np.arange(7)[:, None], firsts[:-1] + index] = True

    logits = torch.tensor(np.where(mask, outputs[:, :12], -1e9))
    parts = [
        torch.distributions.Categorical(logits=logits[:, a:b])
        for a, b in itertools.pairwise(firsts)
    ]
    chosen = sum(part.log_prob(torch.tensor(index[:, i])) for i, part in enumerate(parts))
    unit = torch.distributions.Normal(torch.tensor(outputs[:, 12:]), torch.tensor(log_std).exp())
    turned = torch.distributions.Normal(1 + 3 * unit.loc, 3 * unit.scale).log_prob(
        torch.tensor(turn)
    )
    entropy = sum(part.entropy() for part in parts) + unit.entropy().sum(1)

    arrays = jnp.asarray(outputs), mask if is_masked else None
    found = MIXED._likelihood(*arrays, log_std, action)
    np.testing.assert_allclose(found[0], chosen + turned.sum(1), rtol=1e-5)
    np.testing.assert_allclose(found[1], entropy, rtol=1e-5)
    acting = MIXED._distribution(*arrays, log_std, 1.0, squash=False)
    np.testing.assert_allclose(acting.log_prob(action), found[0], rtol=1e-5)
    squared = np.square(np.tanh(outputs[:, 12:]) - (turn - 1) / 3).mean(axis=1)
    np.testing.assert_allclose(MIXED._cloning(*arrays, action)[0], squared - chosen.numpy(), 1e-5)


def test_random_actions_are_uniform_over_the_legal_ones():
    mask = np.bool_([1, 0, 1, 0, 0, 1, 1, 1, 0])  # A part that allows nothing allows all.
    uniform = jaxrl.random_policy(Spec(DIALS, DIALS)).distribution((), TimeStep(0, mask=mask))
    drawn = jax.vmap(uniform.sample)(jax.random.split(jax.random.key(0), 6000))
    actions, counts = np.unique(drawn, axis=0, return_counts=True)
    assert list(map(tuple, actions)) == list(itertools.product([0, 2], [-1, 0], [5, 6, 7]))
    assert np.abs(counts - 500).max() < 4 * np.sqrt(500)
    assert uniform.log_prob(drawn[0]) == pytest.approx(-np.log(12))


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.parametrize("name", GIVEN)
def test_an_env_gets_actions_in_its_own_space_and_they_are_saved(name, as_vector, tmp_path):
    env = SyncVectorEnv([lambda: Strict(name)] * 2) if as_vector else Strict(name)
    policy = jaxrl.random_policy(env)
    assert jaxrl.loops.rollout(env, policy, length=4).reward.all()
    data = jaxrl.collect(env, policy, episodes=2)
    assert data.spec.observation == {"seen": MultiDiscrete([4, 2])}
    for format, path in (("jaxrl", tmp_path / "own"), ("minari", tmp_path / "parts-v0")):
        data.save(path, format=format)
        assert_same(load(path), data)
    assert jaxrl.evaluate(env, lambda _: GIVEN[name].sample(), episodes=1).returns == [3]


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.parametrize(
    "mask",
    [
        np.int8([0, 0, 1, 1, 0]),
        {"gear": [0, 0, 1, 1, 0]},
        {"gear": (np.int8([0, 0, 1]), np.int8([1, 0])), "turn": None},
    ],
    ids=["flat", "by key", "gymnasium's"],
)
def test_a_mask_for_each_part(mask, as_vector):
    env = SyncVectorEnv([lambda: Strict("dict", mask)] * 2) if as_vector else Strict("dict", mask)
    rows = jaxrl.loops.rollout(env, jaxrl.random_policy(env), length=4)
    assert (rows.mask == [0, 0, 1, 1, 0]).all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"Gear": [0, 0, 1, 1, 0]}, "must be a dict with keys of"),
        (([0, 0, 1, 1, 0], None), "must be a dict with keys of"),
        ({"gear": ([0, 1], [1, 1, 0])}, r"has shape \(2,\), expected \(3,\)"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.evaluate(Strict("dict", mask), lambda _: 0)


def test_masks_for_parts_in_the_observation():
    flags = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    shown = {"action_mask": (np.int8([0, 1]), np.int8([1, 0, 0]))}
    env = gymnasium.wrappers.TransformObservation(
        Strict("tuple"), lambda _: shown, spaces.Dict(action_mask=flags)
    )
    policy = jaxrl.random_policy(env)
    assert jaxrl.collect(env, policy, episodes=2).action.tolist() == [[1, 4]] * 6
    assert jaxrl.Actor(policy)(shown) == (1, 4)


def test_a_part_with_no_legal_choice_is_refused():
    with pytest.raises(ValueError, match="allows no action"):
        jaxrl.evaluate(Strict("dict", np.int8([1, 1, 1, 0, 0])), lambda _: 0)


def test_arrays_of_parts():
    def build(gear):
        action = {"turn": np.zeros((1, 2)), "gear": ([gear], [[0, 0, 5]])}
        spec = Spec(Box(0, 1, (1,)), MIXED)
        return Episodes.from_arrays(observation=[[0]], action=action, terminated=[1], env=spec)

    assert build(3).action.tolist() == [[3, 0, 0, 5, 0, 0]]
    for wrong in (4, 1.5):
        with pytest.raises(ValueError, match=f"action is {wrong:.1f} at row 0, which is outside"):
            build(wrong)


def test_the_saved_sample_of_actions_with_parts():
    data = load(pathlib.Path(__file__).parent / "samples" / "parts-v1.npz")
    assert (data.spec, data._origin) == (Spec(DIALS, MIXED, masked=True), "Sample-v0")
    assert data.observation.tolist() == [[2, 0, 8]]
    assert data.action.tolist() == [[3, 2, -1, 8, 0.5, -1]]


@pytest.mark.slow
def test_dqn_chooses_the_best_legal_combination():
    spec = Spec(Box(-1, 1, (1,)), Hybrid((Discrete(3, start=1), DIALS)), masked=True)
    state, seen = dqn.init(jax.random.key(0), spec, TINY), np.float32([0.5])
    mask = np.bool_([1, 0, 1, 0, 1, 1, 0, 1, 1, 1, 0, 0])
    every = list(itertools.product([1, 2, 3], [0, 1, 2], [-1, 0], [5, 6, 7, 8]))
    legal = list(itertools.product([1, 3], [1, 2], [0], [5, 6]))
    values = dict(zip(every, dqn.q_values(state, seen).tolist(), strict=True))
    gear, dials = jaxrl.Actor(dqn.policy(state))(seen, mask=mask)
    assert (gear, *dials) == max(legal, key=values.get)

    rows = jaxrl.Transition(
        observation=seen[None],
        action=np.float32([[2, 1, -1, 8]]),
        reward=np.float32([1]),
        next_observation=seen[None],
        terminated=np.array([False]),
        next_mask=mask[None],
    )
    error = values[2, 1, -1, 8] - 1 - TINY.discount * max(map(values.get, legal))
    assert dqn.loss(state.params, state, rows)[0] == pytest.approx(error**2, rel=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [(dqn, MIXED), (dqn, MultiDiscrete([5] * 8)), (sac, DIALS), (iql, MIXED)],
)
def test_a_refusal_names_an_algorithm_that_can(algorithm, space):
    with pytest.raises(ValueError, match="ppo takes any actions in an env, and bc from data"):
        algorithm.init(jax.random.key(0), Spec(Box(0, 1, (1,)), space), algorithm.Config())


@pytest.mark.slow
def test_a_hybrid_action_from_training_to_export(tmp_path, capsys):
    def env():
        return Strict("dict", {"gear": [0, 0, 1, 1, 0]})

    jaxrl.train(ppo, env=env, config=TINY_PPO, out=tmp_path, **QUICK)
    assert "observation['mission'] is text, and is left out" in capsys.readouterr().err
    data = jaxrl.collect(env, jaxrl.load(tmp_path).policy(explore=True), episodes=2)
    policy = jaxrl.train(bc, data=data, env=env, config=TINY_BC, **QUICK).policy()
    seen, info = (played := env()).reset()
    action = jaxrl.Actor(policy)(seen, mask=info["action_mask"])
    played.step(action)
    exported = jaxrl.export(policy).call(
        {"seen": np.int32([[0, 1]])}, 0, mask=np.bool_([[0, 0, 1, 1, 0]])
    )
    np.testing.assert_allclose(exported[0]["turn"][0], action["turn"], rtol=1e-5)
    assert exported[0]["gear"].tolist() == [[2, 0]]


@pytest.mark.thorough
def test_ppo_keeps_the_contract_in_a_functional_env_with_parts():
    env = jaxrl.envs.TimeLimit(Steering(), 5)
    jaxrl.envs.check_env(env)
    check_algorithm(ppo, env=env, config=TINY_PPO, checks=["policy", "export"])
    state = ppo.init(jax.random.key(0), env.spec, TINY_PPO.replace(epochs=1, minibatches=1))
    rows = jaxrl.loops.rollout(env, ppo.policy(state, explore=True), length=4, num_envs=3)
    assert (rows.action[..., 0] - 1 != rows.observation[..., 0]).all()
    metrics = jax.jit(ppo.update)(state, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows))[1]
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
