"""Task offloading in a vehicular network, with a team of agents."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_number, check_size
from jaxrl.envs.classic import rendering
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, Spec, TimeStep


class Queues(struct.PyTreeNode):
    """The state after a slot. Each vector has an entry per vehicle, and each matrix a row."""

    slot: jax.Array
    arrivals: jax.Array  # A
    total_arrivals: jax.Array
    backlog: jax.Array  # Q
    sent: jax.Array  # U
    delay: jax.Array  # Z
    total_offloaded: jax.Array
    server_backlog: jax.Array  # H
    processed: jax.Array  # Y
    server_delay: jax.Array  # G


class Offloading(Settings, kw_only=True):
    """In each slot, every vehicle sends its data to a server of its choice.

    The team earns the mean over vehicles of the data sent, less penalties for the queuing delays
    at the vehicle and at the servers. A vehicle observes its backlog and its delay queue, then its
    backlog at each server, then its delay queue at each. The manual has the equations.

    Attributes:
        vehicles: The number of agents.
        servers: The number of actions.
        arrival_low: The least data that reaches a vehicle in a slot. The amount is uniform.
        arrival_high: The most.
        vehicle_delay_bound: The delay at a vehicle above which its delay queue grows.
        server_delay_bound: Likewise, at a server.
        throughput_weight: The reward for each unit of data sent.
        vehicle_weight: The weight of the penalty for delay at the vehicle.
        server_weight: The weight of the penalty for delay at the servers.
        link_rate: The most that a vehicle can send in a slot: one number, or a tuple with one for
            each server. By default there is no limit.
        server_capacity: The most that a server can process in a slot, in the same form. Vehicles
            share it in proportion to their backlogs there.
    """

    vehicles: int = static(default=5)
    servers: int = static(default=5)
    arrival_low: float = 2.4
    arrival_high: float = 3.6
    vehicle_delay_bound: float = 0.2
    server_delay_bound: float = 0.2
    throughput_weight: float = 10.0
    vehicle_weight: float = 1.0
    server_weight: float = 1.0
    link_rate: Any = None
    server_capacity: Any = None

    render_fps = 2

    def __post_init__(self) -> None:
        for name in ("link_rate", "server_capacity"):
            if isinstance(getattr(self, name), list):
                vars(self)[name] = tuple(getattr(self, name))
        super().__post_init__()

    def validate(self) -> None:
        check_size("vehicles", self.vehicles)
        check_size("servers", self.servers)
        for field in dataclasses.fields(self):
            if field.type is float:
                check_number(field.name, getattr(self, field.name), 0)
        check_number("arrival_high", self.arrival_high, above=0)
        check_number("arrival_high − arrival_low", self.arrival_high - self.arrival_low, 0)
        for name in ("link_rate", "server_capacity"):
            limit = getattr(self, name)
            if isinstance(limit, tuple) and len(limit) != self.servers:
                raise ValueError(f"{name} has {len(limit)} entries, but servers is {self.servers}")
            for entry in jax.tree.leaves(limit):
                check_number(name, entry, above=0)

    @property
    def spec(self) -> Spec:
        observation = Box(0, np.inf, (2 + 2 * self.servers,))
        return Spec(observation, Discrete(self.servers), num_agents=self.vehicles)

    def reset(self, key: jax.Array) -> tuple[Queues, TimeStep]:
        return self.start(self._arrivals(key))

    def step(self, key: jax.Array, state: Queues, action: jax.Array) -> tuple[Queues, TimeStep]:
        return self.advance(state, action, self._arrivals(key))

    def start(self, arrivals: jax.Array) -> tuple[Queues, TimeStep]:
        """`reset`, with each vehicle's arrivals given in place of a key."""
        vector = jnp.zeros(self.vehicles, jnp.float32)
        matrix = jnp.zeros((self.vehicles, self.servers), jnp.float32)
        state = Queues(jnp.int32(0), arrivals, arrivals, *[vector] * 3, *[matrix] * 4)
        return state, TimeStep(_observe(state))

    def advance(
        self, state: Queues, action: jax.Array, arrivals: jax.Array
    ) -> tuple[Queues, TimeStep]:
        """`step`, with each vehicle's arrivals given in place of a key."""
        slot, chosen = state.slot + 1, jax.nn.one_hot(action, self.servers, dtype=jnp.float32)

        backlog = jax.nn.relu(state.backlog - state.sent + state.arrivals)
        sent = backlog + arrivals
        if self.link_rate is not None:
            sent = jnp.minimum(sent, (chosen * self._per_server(self.link_rate)).sum(axis=1))
        excess = _ratio(backlog, state.total_arrivals / slot) - self.vehicle_delay_bound
        delay = jax.nn.relu(state.delay + excess)

        offloaded = chosen * sent[:, None]
        total_offloaded = state.total_offloaded + offloaded
        server_backlog = jax.nn.relu(state.server_backlog - state.processed + offloaded)
        processed = server_backlog + offloaded
        if self.server_capacity is not None:
            share = _ratio(server_backlog, server_backlog.sum(axis=0, keepdims=True))
            processed = jnp.minimum(processed, share * self._per_server(self.server_capacity))
        wait = _ratio(server_backlog, total_offloaded / (slot + 1))
        server_delay = jax.nn.relu(state.server_delay + wait - self.server_delay_bound)

        rewards = (
            self.throughput_weight * sent
            - self.vehicle_weight * delay * excess
            - self.server_weight * (server_delay**2).mean(axis=1)
        )
        state = Queues(
            slot=slot,
            arrivals=arrivals,
            total_arrivals=state.total_arrivals + arrivals,
            backlog=backlog,
            sent=sent,
            delay=delay,
            total_offloaded=total_offloaded,
            server_backlog=server_backlog,
            processed=processed,
            server_delay=server_delay,
        )
        return state, TimeStep(_observe(state), rewards.mean())

    def render(self, state: Queues) -> NDArray[np.uint8]:
        """A grid with a row per vehicle and a column per server, shaded by the delay queue."""
        return rendering.grid(np.asarray(state.server_delay) / 20, np.asarray(state.processed) > 0)

    def _arrivals(self, key: jax.Array) -> jax.Array:
        return draws.uniform(key, (self.vehicles,), self.arrival_low, self.arrival_high)

    def _per_server(self, limit: Any) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(limit, jnp.float32), (1, self.servers))


class CongestedOffloading(Offloading, kw_only=True):
    """Offloading in which no fixed choice of servers will do.

    Four links are slower than a vehicle's data arrives, and the server behind the one fast link has
    room for about half of all data. So vehicles must turn to it when their backlogs have grown.
    """

    server_weight: float = 0.1
    link_rate: Any = (1.0, 1.0, 2.0, 2.0, 8.0)
    server_capacity: Any = (20.0, 20.0, 20.0, 20.0, 8.0)


def _ratio(part: jax.Array, whole: jax.Array) -> jax.Array:
    """The ratio, which is 0 where `whole` is."""
    return jnp.where(whole > 0, part / jnp.where(whole > 0, whole, 1), 0)


def _observe(state: Queues) -> jax.Array:
    return jnp.column_stack([state.backlog, state.delay, state.server_backlog, state.server_delay])
