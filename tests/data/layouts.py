"""Writers for other programs' layouts, which use none of jaxrl's code.

Each takes a path and a list of episodes. An episode is a dict of `observations` (with one more row
than the rest), `actions`, `rewards`, and whether it `terminated`.
"""

import pickle

import h5py
import numpy as np


def flat(episodes):
    """The arrays of D4RL."""

    def ends(terminated):
        return np.concatenate(
            [
                (np.arange(n := len(e["rewards"])) == n - 1) & (e["terminated"] == terminated)
                for e in episodes
            ]
        )

    return {
        "observations": np.concatenate([e["observations"][:-1] for e in episodes]),
        "next_observations": np.concatenate([e["observations"][1:] for e in episodes]),
        "actions": np.concatenate([e["actions"] for e in episodes]),
        "rewards": np.concatenate([e["rewards"] for e in episodes]),
        "terminals": ends(True),
        "timeouts": ends(False),
    }


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def npz(path, arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def d4rl(path, episodes):
    hdf5(path, flat(episodes))


def d4rl_without_next(path, episodes):
    hdf5(path, without(flat(episodes), "next_observations"))


def decision_transformer(path, episodes):
    path.write_bytes(pickle.dumps([without(flat([e]), "timeouts") for e in episodes], 4))


def course(path, episodes):
    """Singular keys, and a `terminal` that a time limit sets too."""
    stored = [flat([e | {"terminated": True}]) for e in episodes]
    stored = [{k[:-1]: v for k, v in without(e, "timeouts").items()} for e in stored]
    path.write_bytes(pickle.dumps(stored, 2))


def lists_with_last_observation(path, episodes):
    stored = [
        {name: list(e[name]) for name in ("observations", "actions", "rewards")}
        | {"terminations": flat([e])["terminals"], "truncations": flat([e])["timeouts"]}
        for e in episodes
    ]
    path.write_bytes(pickle.dumps(stored, 5))


def stable_baselines(path, episodes):
    arrays = flat(episodes)
    actions = arrays["actions"]
    stored = {"obs": arrays["observations"], "actions": actions.reshape(len(actions), -1)}
    stored["episode_starts"] = np.roll(arrays["terminals"] | arrays["timeouts"], 1)
    stored["episode_returns"] = [e["rewards"].sum() for e in episodes]
    npz(path, stored | {"rewards": arrays["rewards"]})


def imitation(path, episodes):
    names = {"obs": "observations", "acts": "actions", "rews": "rewards"}
    stored = {key: np.concatenate([e[name] for e in episodes]) for key, name in names.items()}
    stored["infos"] = np.array([{}] * len(stored["acts"]))
    stored["terminal"] = [e["terminated"] for e in episodes]
    npz(
        path, stored | {"indices": np.cumsum([len(e["actions"]) for e in episodes[:-1]], dtype=int)}
    )
