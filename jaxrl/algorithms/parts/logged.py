"""What the learners of logged decisions share: their state, outcomes and the policy served."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts import configs, items, policies, states, support
from jaxrl.algorithms.parts.actions import ANY_ACTIONS
from jaxrl.algorithms.parts.items import ItemInputs
from jaxrl.algorithms.parts.preprocessor import Preprocessor
from jaxrl.data import Episodes
from jaxrl.data.sampling import decisions
from jaxrl.settings import setting
from jaxrl.spaces import Candidates, Items, listed, plain_name
from jaxrl.spaces.distributions import Categorical
from jaxrl.types import Discrete, Policy, PyTree, Spec, TimeStep, Transition


def weight_decay(default: float) -> Any:
    doc = "Decoupled weight decay, as in AdamW, which keeps a network from fitting noise."
    return setting(default, doc, low=0)


class Config(configs.Config, kw_only=True):
    """The settings of a learner of logged decisions."""

    weight_decay: float = weight_decay(0.0)
    supported_only: bool = setting(
        True,
        "Whether it learns where the logging policy gave an action no chance, and rules that out.",
        static=True,
    )
    policy_temperature: float = setting(
        0.0, "π is the softmax of the values over this, and greedy at 0.", low=0
    )
    metrics: tuple[str, ...] = setting(
        (), "A table's metrics that it also predicts, such as a cost for a budget.", static=True
    )
    hidden: tuple[int, ...] = configs.hidden((64, 64))
    clip_observations: float | None = configs.clip_observations(10.0)
    batch_size: int = configs.batch_size(256)

    def validate(self) -> None:
        super().validate()
        if "reward" in self.metrics:
            raise ValueError("metrics are those besides the reward")


class State(states.WithTargets, kw_only=True):
    """All that the next update needs.

    Attributes:
        metric_units: What a network's output of 1 stands for in each metric.
        items: What the networks are told of the actions, if they score them by two towers.
        least_support: The chance of support below which an action is ruled out.
    """

    metric_units: jax.Array
    items: ItemInputs | None
    least_support: jax.Array


AnyState = TypeVar("AnyState", bound=State)


def blank(
    kind: type[AnyState], key: jax.Array, spec: Spec, config: Any, *, has_towers: bool, **more: Any
) -> AnyState:
    """A state with no networks yet."""
    state = kind._blank(
        key,
        spec,
        config,
        metric_units=jnp.ones(len(config.metrics), jnp.float32),
        items=ItemInputs.of(actions(spec)) if has_towers else None,
        least_support=jnp.float32(0),
        **more,
    )
    return state.replace(preprocessor=Preprocessor.of(items.own_spec(spec), config))


def prepared(state: AnyState, data: Episodes, units: Any) -> AnyState:
    """With the data's types and statistics, and with a unit for the reward and each metric."""
    own = state.preprocessor.fit(state.config, items.own_spec(state.spec), items.own_data(data))
    return state.replace(
        preprocessor=own.replace(reward_unit=jnp.float32(units[0])),
        metric_units=jnp.array(units[1:], jnp.float32),
        items=state.items and state.items.fit(data),
        least_support=jnp.float32(support.least(data)),
    )


def actions(spec: Spec) -> Discrete:
    """The actions' space, which must suit such a learner."""
    if not isinstance(spec.action, Discrete) or spec.num_agents is not None:
        raise ValueError(
            f"logged_dqn and bandit need one agent with Discrete actions, but spec is {spec}; "
            f"{ANY_ACTIONS}"
        )
    return spec.action


def outcomes(config: Any, rows: Transition) -> dict[str, Any]:
    """The rewards and then each of the config's metrics, by name."""
    return {name or "reward": decisions.outcome(rows, name) for name in (None, *config.metrics)}


def units(state: State) -> jax.Array:
    """What an output of 1 stands for in each of those."""
    return jnp.concatenate([state.preprocessor.reward_unit[None], state.metric_units])


class Served(Policy):
    """Takes the action that is worth most, less any price of its metrics, among its options.

    Attributes:
        state: The algorithm's, with only the networks that acting needs.
        temperature: That of a softmax in place of the greedy choice.
        price_list: What a unit of each metric costs, in units of reward.
    """

    state: Any
    temperature: Any
    price_list: jax.Array | None = None

    @classmethod
    def of(cls, state: State, explore: bool, temperature: Any, prices: Any) -> Self:
        """Checks the arguments of an algorithm's `policy`."""
        if temperature is None:
            temperature = state.config.policy_temperature
            temperature = jnp.where(explore & (temperature == 0), 1, temperature)
        check_number("temperature", temperature, 0)
        acting = state.replace(target_params={}, optimizer_state={})
        own = cls(acting, jnp.asarray(temperature, jnp.float32))
        return own if not prices else own._priced(prices)

    @property
    def spec(self) -> Spec:
        """The spaces that it acts in."""
        spec: Spec = self.state.spec
        return spec

    @property
    def prices(self) -> dict[str, float]:
        """The price of each metric that has one."""
        if self.price_list is None:
            return {}
        each = zip(self.state.config.metrics, np.asarray(self.price_list), strict=True)
        return {name: float(str(price)) for name, price in each if price}

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Categorical:
        probs = self.probabilities(timestep.observation, timestep.mask)
        return Categorical(probs, actions(self.spec).start)

    def probabilities(self, observation: PyTree, mask: Any) -> jax.Array:
        """Each action's, for raw observations with any leading axes."""
        options = self._options(observation, mask)
        return policies.softened(self._net_values(observation), options, self.temperature)

    def _net_values(self, observation: PyTree) -> jax.Array:
        values: Any = self._values(observation)
        if self.price_list is not None:
            values -= jnp.einsum("...mk,m->...k", self._metrics(observation), self.price_list)
        return jnp.asarray(values)

    def _metrics(self, observation: PyTree) -> jax.Array:
        """What each action would come to in each metric, of shape (…, metrics, actions)."""
        raise NotImplementedError

    def _options(self, observation: PyTree, mask: Any) -> Any:
        """The actions that it may take."""
        raise NotImplementedError

    def _priced(self, prices: Any) -> Self:
        if not isinstance(prices, Mapping):
            raise TypeError(f'prices must be like {{"cost": 0.5}}, got {prices!r}')
        names = list(map(plain_name, self.state.config.metrics))
        vector = np.array([self.prices.get(x, 0) for x in self.state.config.metrics], np.float32)
        for name, price in prices.items():
            check_number(f"prices[{name!r}]", price)
            if plain_name(name) not in names:
                raise ValueError(
                    f"the policy predicts {listed(names) or 'no metrics'}, and not {name!r}; train "
                    f'it with config={{"metrics": ["{name}"]}}, or --config.metrics {name}'
                )
            vector[names.index(plain_name(name))] = price
        return self._changed(price_list=jnp.asarray(vector))

    def _offered(self, space: Items | Candidates) -> Self:
        """The same policy among other items or candidates, with features in the same space."""
        return self._changed(state=items.offered(self.state, space))

    def _changed(self, **changes: Any) -> Self:
        """Unlike `replace`, it keeps what a Run has noted on the policy."""
        new = self.replace(**changes)
        vars(new).update(vars(self) | vars(new))
        return new
