"""`.npz` demonstrations: flat arrays, as stable-baselines and the imitation library save them."""

import numpy as np

from jaxrl.data import columns
from jaxrl.data.episodes import Endings, Episodes, build_labelled
from jaxrl.data.files import fields
from jaxrl.data.files.archives import Archive
from jaxrl.types import Transition


def read(archive: Archive, endings: Endings | None) -> Episodes:
    """Reads either layout, or D4RL's fields in an archive."""
    keys, others = fields.recognise(archive.names)
    if "indices" in others:
        archive.check_fits([*keys.values(), "indices"])
        others.remove("indices")
        return fields.noting(_from_imitation(archive, keys), others)
    archive.check_fits(keys.values())
    return fields.noting(fields.from_flat(keys, archive, endings), others)


def _from_imitation(archive: Archive, keys: dict[str, str]) -> Episodes:
    """`indices` splits the actions; an episode has one more observation, and one `terminal`."""
    observations = columns.read(keys["observation"], archive[keys["observation"]])
    splits = columns.scalars("indices", archive["indices"], None).astype(np.int64)
    size = len(observations) - len(splits) - 1
    lengths = np.diff(splits, prepend=0, append=size)
    if (bad := columns.first(lengths < 1)) is not None:
        raise ValueError(
            f"indices gives episode {bad} no steps: {keys['observation']} has "
            f"{len(observations):,} rows, for {len(lengths):,} episodes"
        )
    read = fields.checked({k: keys[k] for k in ("action", "reward") if k in keys}, archive, size)
    is_final = np.zeros(len(observations), bool)
    is_final[np.cumsum(lengths + 1) - 1] = True
    rows = Transition(
        observation=observations[~is_final], next_observation=None, terminated=None, **read
    )
    data = build_labelled(rows, lengths, observations[is_final])
    if "done" not in keys:
        return data
    done = columns.flags(keys["done"], archive[keys["done"]], None)
    if len(done) != len(lengths):
        raise ValueError(f"{keys['done']} has {len(done):,} rows, for {len(lengths):,} episodes")
    return fields.with_done(data, done)
