import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxrl
from jaxrl import Box, Discrete, Spec, TimeStep
from jaxrl.algorithms import sac
from jaxrl.envs import TimeLimit
from jaxrl.networks import MLP, SquashedNormal
from tests.helpers import TINY_SAC, assert_close, random_batch, start_loop

KEY = jax.random.key(0)
ACTIONS = Box([0, -3], [10, -1])
SPEC = Spec(Box(-np.inf, np.inf, (5,)), ACTIONS)
update = jax.jit(sac.update)


class Aim(jaxrl.Settings):
    """One state. The reward is 1 at the action (7, −2.5), and falls with the distance from it."""

    terminates: bool = False

    spec = Spec(Box(0, 1, (1,)), ACTIONS)

    def reset(self, key):
        return (), TimeStep(jnp.ones(1))

    def step(self, key, state, action):
        miss = (action - jnp.array([7, -2.5])) / jnp.array([5, 1])
        return (), TimeStep(jnp.ones(1), 1 - miss @ miss, self.terminates)


@pytest.mark.slow
@pytest.mark.parametrize(("terminates", "value"), [(False, 2), (True, 1)])
def test_it_finds_the_best_action_and_a_time_limit_is_not_an_ending(terminates, value):
    config = sac.Config(
        hidden=(32,),
        learning_rate=5e-3,
        discount=0.5,
        target_rate=0.05,
        temperature=0.01,
        learn_temperature=False,
        batch_size=64,
        buffer_size=3000,
    )
    loop = jaxrl.loops.Online(sac, TimeLimit(Aim(terminates), 2), warmup=500)
    state = loop.run(start_loop(loop, config, algorithm=sac), 3000)[0].state
    action = jaxrl.Actor(sac.policy(state))(np.ones(1))
    np.testing.assert_allclose((action - [7, -2.5]) / [5, 1], 0, atol=0.15)
    assert sac.q_values(state, np.ones(1), action) == pytest.approx(value, abs=0.1)


class TestSquashedNormal:
    normal = SquashedNormal(jnp.array([0.3, -0.5]), jnp.array([-0.4, -1.0]), ACTIONS)

    def test_the_density_is_in_the_envs_units_and_describes_the_draws(self):
        centres = (np.arange(200) + 0.5) / 200
        grid = np.stack(np.meshgrid(10 * centres, 2 * centres - 3), axis=-1).reshape(-1, 2)
        mass = np.exp(jax.vmap(self.normal.log_prob)(grid)) * 20 / 200**2
        assert mass.sum() == pytest.approx(1, abs=1e-3)
        actions, log_probs = jax.vmap(self.normal.draw)(jax.random.split(KEY, 20_000))
        np.testing.assert_allclose(actions.mean(axis=0), mass @ grid, rtol=0.01)
        np.testing.assert_allclose(log_probs, jax.vmap(self.normal.log_prob)(actions), atol=2e-3)

    def test_a_mean_of_50_and_actions_at_or_past_a_bound_give_finite_gradients(self):
        def total(outputs):
            normal = SquashedNormal.from_outputs(outputs, ACTIONS)
            edges = normal.log_prob(jnp.array([10.0, -3.0])) + normal.log_prob(
                jnp.array([11.0, 0.0])
            )
            return normal.draw(KEY)[1] + edges

        value, gradient = jax.value_and_grad(total)(jnp.array([50.0, -50.0, 0.0, 30.0]))
        assert np.isfinite([value, *gradient]).all()

    def test_rounding_never_passes_a_bound_and_equal_bounds_are_kept(self):
        low, high = np.float32([0.1, -0.7, 4]), np.float32([0.7, 0.3, 4])
        for mean, bound in [(50.0, high), (-50.0, low)]:
            normal = SquashedNormal(jnp.full(3, mean), jnp.zeros(3), Box(low, high))
            action, log_prob = normal.draw(KEY)
            assert ((action >= low) & (action <= high)).all()
            np.testing.assert_allclose(action, bound, rtol=1e-6)
            assert np.isfinite(log_prob)


class TestUpdate:
    state, batch = sac.init(KEY, SPEC, TINY_SAC), random_batch(SPEC, 6)

    def test_data_at_the_bounds_and_a_saturated_actor_stay_finite(self):
        actor = self.state.params["actor"]
        actor = actor | {"2": actor["2"] | {"bias": jnp.array([50.0, -50.0, 0.0, 0.0])}}
        state = self.state.replace(params=self.state.params | {"actor": actor})
        state, metrics = update(
            state, self.batch.replace(action=np.float32([[0, -1], [10, -3]] * 3))
        )
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((state.params, metrics)))

    def test_each_update_has_fresh_noise(self):
        after, first = update(self.state, self.batch)
        _, second = update(self.state.replace(key=after.key), self.batch)
        assert first["entropy"] != second["entropy"]
        assert first["q_value"] == second["q_value"]

    @pytest.mark.slow
    def test_a_rows_discount_and_weight_are_used(self):
        noise, going = np.ones((6, 2), np.float32), self.batch.replace(terminated=np.zeros(6, bool))
        future = sac.critic_target(self.state, going, noise) - going.reward
        discount = np.linspace(0, 1, 6, dtype=np.float32)
        target = sac.critic_target(self.state, going.replace(discount=discount), noise)
        assert_close(target, going.reward + discount / 0.99 * future)
        loss, q = sac.critic_loss(
            self.state.params["q1"], self.state, going.replace(weight=discount), target
        )
        assert_close(loss, np.mean(discount * (q - target) ** 2))

    @pytest.mark.slow
    def test_a_team_learns_as_its_agents_would_row_by_row(self):
        team = Spec(SPEC.observation, ACTIONS, num_agents=3)
        batch, noise = random_batch(team, 4), jax.random.normal(KEY, (2, 4, 3, 2))
        rows = jax.tree.map(lambda x: np.repeat(x, 3) if x.ndim == 1 else x.reshape(12, -1), batch)
        together, metrics = update(self.state.replace(spec=team), batch, noise=noise)
        apart, _ = update(self.state, rows, noise=noise.reshape(2, 12, 2))
        assert_close(together.optimizer_state, apart.optimizer_state)
        assert metrics["priority"].shape == (4,)

    def test_a_column_cannot_broadcast(self):
        with pytest.raises(ValueError, match=r"batch.reward has shape \(6, 1\)"):
            sac.update(self.state, self.batch.replace(reward=self.batch.reward[:, None]))
        with pytest.raises(ValueError, match=r"noise has shape \(6, 2\), expected \(2, 6, 2\)"):
            sac.update(self.state, self.batch, noise=np.zeros((6, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_actions_of_any_shape_and_images_among_the_observations(shape):
    observation = {"camera": Box(0, 255, (36, 40, 3), np.uint8), "gear": Discrete(4, 1)}
    spec = Spec(observation, Box(-1, 1, shape))
    state = jax.eval_shape(sac.init, KEY, spec, TINY_SAC)
    assert state.params["q1"]["layers_0"]["image_0"]["0"]["kernel"].shape == (8, 8, 3, 32)
    batch = random_batch(spec, 4)
    assert jax.eval_shape(sac.update, state, batch)[1]["priority"].shape == (4,)
    shown = TimeStep(jax.tree.map(lambda x: x[0], batch.observation))
    for explore in (False, True):
        policy = sac.policy(state, explore=explore)
        _, action, log_prob = jax.eval_shape(lambda p: p.act((), KEY, shown), policy)
        assert (action.shape, log_prob.shape) == (shape, ())


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        (Spec(SPEC.observation, Discrete(2)), {}, "sac needs a Box of float actions"),
        (Spec(SPEC.observation, Box(0, np.finfo("f").max)), {}, "need finite bounds"),
        (SPEC, {"actor": MLP((4,), 2)}, r"actor must give .* of shape \(1, 4\)"),
        (SPEC, {"critic": MLP((4,), 2)}, "critic must give one value per row"),
        (SPEC, {"critic": nn.Dense}, "critic must be a flax.linen.Module instance"),
        (SPEC, {"value": MLP((4,), 1)}, "used only with learn_value=True"),
        (SPEC, {"temperature": 0}, "temperature must be above 0"),
        (SPEC, {"num_critics": 0}, "num_critics must be at least 1"),
        (SPEC, {"replay": "none", "n_step": 2}, "n_step must be 1 when replay is 'none'"),
        (SPEC, {"replay": "prioritised"}, "replay must be one of"),
    ],
)
def test_bad_input_is_named(spec, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sac.init(KEY, spec, TINY_SAC.replace(**settings))
