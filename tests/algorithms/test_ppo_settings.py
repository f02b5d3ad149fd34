"""PPO's limits on the step, the inputs and the rewards, and its shared encoder."""

import jax
import numpy as np
import pytest

from jaxrl import Box, Discrete, Spec, TimeStep
from jaxrl.algorithms import ppo
from tests.helpers import TINY_PPO, assert_close, random_batch, vector_spec

KEY, SPEC = jax.random.key(0), vector_spec(3, 2)
update = jax.jit(ppo.update)


def on_policy(state, rows=8):
    batch, policy = random_batch(state.spec, rows), ppo.policy(state, explore=True)
    log_prob = jax.vmap(lambda x, action: policy.distribution((), TimeStep(x)).log_prob(action))
    return batch.replace(
        log_prob=log_prob(batch.observation, batch.action), truncated=np.zeros(rows, bool)
    )


@pytest.mark.slow
def test_target_kl_ends_an_update_where_fewer_epochs_would():
    config = TINY_PPO.replace(minibatches=1, learning_rate=0.05, normalize_observations=False)
    once = ppo.init(KEY, SPEC, config.replace(epochs=1))
    batch = on_policy(once)
    limited = ppo.init(KEY, SPEC, config.replace(epochs=4, target_kl=1e-6))
    after, metrics = update(limited, batch)
    assert metrics["stopped_share"] == 0.75
    assert_close(after.params, update(once, batch)[0].params)
    loose = limited.replace(config=limited.config.replace(target_kl=np.float32(1e6)))
    assert update(loose, batch)[1]["stopped_share"] == 0


def test_clipping_is_that_of_the_data_by_hand():
    plain = ppo.init(KEY, SPEC, TINY_PPO)
    state = ppo.init(KEY, SPEC, TINY_PPO.replace(clip_observations=0.5, clip_rewards=0.25))
    seen = {"reward_unit": np.float32(2), "batches": np.float32(1)}
    plain, state = (x.replace(preprocessor=x.preprocessor.replace(**seen)) for x in (plain, state))
    batch = on_policy(plain)
    by_hand = batch.replace(
        observation=np.clip(batch.observation, -0.5, 0.5),
        next_observation=np.clip(batch.next_observation, -0.5, 0.5),
        reward=np.clip(batch.reward, -0.5, 0.5),
    )
    assert_close(ppo.advantages(state, batch), ppo.advantages(plain, by_hand))
    acting = (ppo.policy(own, explore=True) for own in (state, plain))
    seen = TimeStep(np.float32([9, -9, 0.1])), TimeStep(np.float32([0.5, -0.5, 0.1]))
    assert_close(*(own.distribution((), x).probs for own, x in zip(acting, seen, strict=True)))


@pytest.mark.slow
def test_a_shared_encoder_is_pytorchs():
    torch = pytest.importorskip("torch")
    config = TINY_PPO.replace(share_encoder=True, convolutions=[(2, 3, 1)], encoder_width=5)
    config = config.replace(hidden=(), normalize_advantages=False, clip_range=9.0)
    state = ppo.init(KEY, Spec(Box(-1, 1, (4, 4, 3)), Discrete(3)), config)
    batch, weights = on_policy(state), state.params["shared"]
    own = jax.tree.map(lambda x: torch.tensor(np.array(x), requires_grad=True), weights)

    def linear(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    conv, dense = own["encoder"]["image_0"]["0"], own["encoder"]["image_0"]["3"]
    images = torch.tensor(np.array(batch.observation)).permute(0, 3, 1, 2)
    grids = torch.nn.functional.conv2d(images, conv["kernel"].permute(3, 2, 0, 1), conv["bias"])
    features = linear(dense, grids.relu().flatten(1)).relu()
    policy = torch.distributions.Categorical(logits=linear(own["actor"]["0"], features))
    action, log_prob, reward = (
        torch.tensor(np.array(x)) for x in (batch.action, batch.log_prob, batch.reward)
    )
    gain = ((policy.log_prob(action) - log_prob).exp() * reward).mean()
    (0.5 * (linear(own["value"]["0"], features)[:, 0] - reward).square().mean() - gain).backward()

    more = {"inputs": batch.observation, "advantage": batch.reward, "target": batch.reward}
    rows = ppo.Minibatch(**vars(batch), **more, next_inputs=None)
    grads = jax.grad(ppo.loss, has_aux=True)(state.params, state, rows)[0]["shared"]
    assert_close(grads, jax.tree.map(lambda x: x.grad.numpy(), own))
