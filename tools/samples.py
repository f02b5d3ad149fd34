"""`python -m tools.samples` saves a tiny run of each algorithm, in tests/samples/<version>/.

Beside each go some observations, and what its policy did in them before it was saved. If the
version has its samples, algorithms that lack one go into a further folder beside them.
"""

import json
import pathlib
from typing import Any

import numpy as np
import pandas as pd

import jaxrl
from jaxrl.algorithms import BUILT_IN

SAMPLES = pathlib.Path(__file__).parents[1] / "tests" / "samples"
_SMALL = {"hidden": (4,), "batch_size": 8, "learning_rate": 0.01}
_REPLAY = _SMALL | {"buffer_size": 32}
_ROLLOUTS = {"hidden": (4,), "rollout_steps": 4, "epochs": 2}
_MEMORY = {"memory": "gru", "memory_size": 4}
_VDN = {"mixer": "vdn", "agent_weights": "with_id", "discount": 0.0}
_SPREAD = "simple_spread_v4"
# Each algorithm's settings, its env, its data's files, and further arguments of `train`.
_RUNS: dict[str, tuple[dict[str, Any], str | None, Any, dict[str, Any]]] = {
    "alphazero": (_ROLLOUTS | {"hidden": (8,), "simulations": 3}, "pgx/tic_tac_toe", None, {}),
    "bandit": (_SMALL | {"learning_rate": 0.1}, None, "items", {}),
    "bc": (_SMALL | {"context": 2}, "Pendulum-v1", "pendulum", {}),
    "cql": (
        _REPLAY
        | {"samples": 2, "calibrate": True, "target_gap": 1.0, "reward_normalization": "d4rl"},
        "Pendulum-v1",
        "pendulum",
        {},
    ),
    "crossq": (_REPLAY | {"critic_hidden": (4,), "renorm_warmup": 10}, "Pendulum-v1", None, {}),
    "decision_transformer": (
        {"width": 4, "layers": 1, "context": 3, "max_episode_steps": 20, "batch_size": 4},
        "Pendulum-v1",
        "pendulum",
        {"target_returns": [-50]},
    ),
    "dilo": (_SMALL, "Pendulum-v1", {"offline": "pendulum", "expert": "demonstration"}, {}),
    "discrete_sac": (_REPLAY | {"hidden": ()}, "CartPole-v1", None, {}),
    "dqn": (
        _REPLAY | {"hidden": (), "learning_rate": 1e-3, "replay": "prioritized", "n_step": 2},
        "CartPole-v1",
        None,
        {"sweep": {"discount": [0.9, 0.99]}, "keep_best": "evaluation/return_mean"},
    ),
    "flow_bc": (_SMALL | {"chunk_size": 3, "warmup_updates": 0}, "Pendulum-v1", "pendulum", {}),
    "fql": (_REPLAY | {"chunk_size": 2}, "Pendulum-v1", "pendulum", {}),
    "iql": (_REPLAY, "Pendulum-v1", "pendulum", {}),
    "logged_dqn": (_SMALL | {"bcq_threshold": 0.1}, None, "offers", {"held_out": 0.25}),
    "ppo": (
        {"hidden": (4,), "rollout_steps": 4, "epochs": 2},
        "Pendulum-v1",
        None,
        {"num_envs": 2},
    ),
    "pqn": ({"hidden": (8,), "rollout_steps": 4, "epochs": 2}, "Acrobot-v1", None, {"num_envs": 2}),
    "qr_dqn": (_REPLAY | {"hidden": (), "num_quantiles": 3}, "CartPole-v1", None, {}),
    "rainbow": (_REPLAY | {"hidden": (), "num_atoms": 5}, "CartPole-v1", None, {}),
    "rebrac": (
        _REPLAY | {"reward_normalization": "std"},
        "Pendulum-v1",
        "pendulum",
        {"keep_at": [20]},
    ),
    "recoil": (_SMALL, "Pendulum-v1", {"offline": "pendulum", "expert": "demonstration"}, {}),
    "sac": (_REPLAY, "Pendulum-v1", None, {}),
    "td3": (_REPLAY, "Pendulum-v1", None, {"warmup": 8}),
    "tqc": (_REPLAY | {"num_quantiles": 3, "noise_correlation": 0.5}, "Pendulum-v1", None, {}),
    "xqc": (_REPLAY | {"critic_hidden": (4,), "num_atoms": 5}, "Pendulum-v1", None, {}),
    # Settings that change what a state holds. The algorithm's name comes before the hyphen.
    "bc-memory": (_SMALL | _MEMORY | {"hidden": ()}, "Pendulum-v1", "pendulum", {}),
    "ppo-schedules": (
        _ROLLOUTS,
        "Pendulum-v1",
        None,
        {
            "sweep": [{"env.mass": 1, "discount": 0.9}, {"env.mass": 2, "discount": 0.5}],
            "schedules": {"env.gravity": {0: 5, 50: 10}, "clip_range": {0: 0.3, 50: 0.1}},
        },
    ),
    "logged_dqn-candidates": (_SMALL, None, "candidates", {}),
    "sac-prior": (_REPLAY | {"cloning_updates": 9}, "Pendulum-v1", "pendulum", {}),
    "ppo-team": (
        _ROLLOUTS
        | _MEMORY
        | {"memory": "lstm", "global_critic": True, "agent_weights": "separate"},
        _SPREAD,
        None,
        {},
    ),
    "pqn-team": (  # With targets near 0, no one action comes to dominate.
        _ROLLOUTS | _MEMORY | _VDN | {"hidden": (), "learning_rate": 0.1, "reward_divisor": 1e6},
        "jaxrl/Offloading-v0",
        None,
        {},
    ),
}

# The call of `tune` whose folder, as it was in its second rung, is the sample `search-v1`.
SEARCH: dict[str, Any] = {"env": "CartPole-v1", "config": _REPLAY, "steps": 64, "candidates": 2}
SEARCH |= {"seeds": 1, "tuned": False, "adapt": False, "eval_episodes": 1, "progress": False}


def actions(policy: jaxrl.Policy, observations: Any) -> list[Any]:
    """What a policy does in one episode of these observations, with a reward of −1 for each."""
    act, spec = jaxrl.Actor(policy), policy.spec  # type: ignore[attr-defined]
    mask = np.ones(spec.action.n, bool) if spec.masked else None
    return [act(np.float32(observation), -1.0, mask=mask).tolist() for observation in observations]


def algorithm_of(name: str) -> Any:
    """The algorithm of the sample with this name."""
    return BUILT_IN[name.partition("-")[0]]


def env_for(name: str) -> dict[str, Any]:
    """The `env` argument, for a sample whose env has no id to be made from."""
    if _RUNS[name][1] != _SPREAD:
        return {}
    from mpe2 import simple_spread_v4

    return {"env": simple_spread_v4.parallel_env}


def data_of(folder: pathlib.Path, names: Any) -> Any:
    """The `data` of a sample, given its file's name or a dict of names."""
    if isinstance(names, dict):
        return {part: data_of(folder, name) for part, name in names.items()}
    return names and jaxrl.data.load(folder / f"{names}.npz")


def data_for(name: str, folder: pathlib.Path, names: Any) -> dict[str, Any]:
    """The argument by which a sample takes its data, if it has some."""
    return {"prior" if name.endswith("-prior") else "data": data_of(folder, names)} if names else {}


def _datasets(rng: np.random.Generator) -> dict[str, jaxrl.data.Episodes]:
    env = "Pendulum-v1"
    played = jaxrl.collect(env, jaxrl.random_policy(env), episodes=4, max_steps=12)
    table = pd.DataFrame({"age": rng.uniform(20, 80, 48), "city": rng.choice(["Oslo", "Rome"], 48)})
    table = table.assign(action=rng.choice(["call", "mail"], 48), propensity=0.5)
    table = table.assign(reward=(table.age > 50) == (table.action == "call"))
    items = pd.DataFrame({"action": ["call", "mail", "post"], "price": [9, 1, 2.5]})
    listed = [[{"price": x} for x in rng.uniform(1, 9, 3).round(1)] for _ in range(len(table))]
    among = table.assign(possible_actions=listed, action=[own[0] for own in listed])
    return {
        "pendulum": played[:3],
        "demonstration": played[3],
        "offers": jaxrl.data.load(table),
        "items": jaxrl.data.load(table, action_features=items),
        "candidates": jaxrl.data.load(among),
    }


def main() -> None:
    folder, rng = SAMPLES / jaxrl.__version__, np.random.default_rng(0)
    earlier = list(SAMPLES.glob(f"{jaxrl.__version__}*/"))  # Those are never made again.
    names = [name for name in _RUNS if not any((own / name).exists() for own in earlier)]
    if not names:
        raise SystemExit("every algorithm has a sample of this version")
    if earlier:
        folder = folder.with_name(f"{folder.name}-{len(earlier) + 1}")
    folder.mkdir()
    datasets, runs = _datasets(rng) if any(_RUNS[name][2] for name in names) else {}, {}
    for name, data in datasets.items():
        data.save(folder / f"{name}.npz")
    for name in names:
        algorithm, (settings, env, files, options) = algorithm_of(name), _RUNS[name]
        options |= (
            {"env": env, "out": folder / name} | data_for(name, folder, files) | env_for(name)
        )
        options |= {"steps": 40, "eval_every": 20, "eval_episodes": 1, "progress": False}
        run = jaxrl.train(
            algorithm, config=algorithm.Config(**settings), tuned=False, adapt=False, **options
        )
        shape = run.state.spec.agent_shape + run.state.spec.observation.shape
        seen = rng.normal(0, 2, (12, *shape)) if env else datasets[files].observation[:12]
        is_board = run.state.spec.two_player
        seen = np.float64(seen > 1 if is_board else seen).round(2).tolist()
        runs[name] = {"data": files, "observations": seen, "actions": actions(run.policy(), seen)}
        assert len(np.unique(runs[name]["actions"])) > 1, f"{name}'s actions would show nothing"
        (folder / name / ".lock").unlink(missing_ok=True)
    columns = {
        name: {"actions": data.action.tolist(), "returns": data.returns.tolist()}
        for name, data in datasets.items()
    }
    (folder / "expected.json").write_text(json.dumps({"runs": runs, "datasets": columns}) + "\n")


if __name__ == "__main__":
    main()
