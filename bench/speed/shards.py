"""What each device holds and computes, as one run is spread over more of them. Nothing is timed."""

import jax

from bench.harness import report
from jaxrl.algorithms import dqn, ppo
from tools import programs

COUNTS, ENVS = (1, 2, 4, 8), 1024
_DQN = dqn.Config(buffer_size=2**20, batch_size=4096)
_PPO = ppo.Config(rollout_steps=64, minibatches=4)
RUNS = {
    "DQN": (dqn, _DQN),
    "DQN with priorities": (dqn, _DQN.replace(replay="prioritized")),
    "PPO": (ppo, _PPO),
    "PPO with a GRU": (ppo, _PPO.replace(memory="gru")),
}


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    rows = []
    for name, (algorithm, config) in RUNS.items():
        each = [
            programs.costs(programs.online(algorithm, "CartPole-v1", config, own, num_envs=ENVS))
            for own in (jax.devices()[:count] for count in COUNTS)
        ]
        columns = zip(*each, strict=True)
        rows.append([name, *(", ".join(f"{x / 1e6:,.1f}" for x in own) for own in columns)])
    title = f"each of {', '.join(map(str, COUNTS))} devices"
    report.table([title, "MB held", "MB of temporaries", "millions of operations"], rows)


if __name__ == "__main__":
    main()
