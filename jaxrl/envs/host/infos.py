"""Reading chosen entries of gymnasium's `info`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.alerts import Alerts
from jaxrl._helpers.checks import nearest
from jaxrl.envs.infos import SUCCESS

_SCALAR = "a number; only collect and rollout keep an array, and only if the first step has it"


class InfoReader:
    """Reads some keys, and `is_success`, as float32 with a leading env axis and NaN if absent.

    Args:
        keys: Those that the user chose.
        are_scalars: Whether each must be one number. If not, its first value gives its shape.
        needed: Those of the keys that the algorithm learns from, which every step must give.
    """

    def __init__(
        self, keys: Sequence[str], *, are_scalars: bool, needed: Sequence[str] = ()
    ) -> None:
        self._needed = needed
        self.keys, self._alert = tuple(keys), Alerts()
        self._shapes: dict[str, tuple[int, ...]] = dict.fromkeys(keys if are_scalars else (), ())
        self._unseen = set(keys)

    def read(self, infos: Sequence[Any], ended: NDArray[np.bool_], *, is_vector: bool) -> Any:
        """Takes each single env's info, or the one of a vector env. Returns a dict of arrays."""
        if not (self.keys or np.count_nonzero(ended)):
            return {SUCCESS: _absent(len(ended))}
        found = {}
        for key in dict.fromkeys([*self.keys, SUCCESS]):
            if is_vector:
                values = [_of_one_env(infos[0], key, i, is_last) for i, is_last in enumerate(ended)]
            else:
                values = [info.get(key) if isinstance(info, Mapping) else None for info in infos]
            found[key] = self._array(key, values)
            if key in self._needed and not np.isfinite(found[key]).all():
                _refuse(key, infos[0])
        for key in self._unseen if ended.any() else ():
            names = [str(name) for name in infos[0] if not str(name).startswith("_")]
            self._alert(
                key,
                f"info_keys has {key!r}, which the env gave at no step of an episode; its last "
                f"info has {', '.join(names) or 'no keys'}{nearest(key, names)}",
            )
        return found

    def as_extras(self, found: Mapping[str, Any]) -> Any:
        """The chosen entries of what `read` gave, with 0 for those that were absent."""
        return {key: np.where(np.isnan(found[key]), 0, found[key]) for key in self.keys} or None

    def _array(self, key: str, values: list[Any]) -> NDArray[np.float32]:
        given = {i: np.asarray(x) for i, x in enumerate(values) if x is not None}
        if key not in self.keys:  # It was not asked for, so it must cause no error.
            given = {i: x for i, x in given.items() if x.dtype.kind in "biuf" and not x.ndim}
        shape = self._shapes.setdefault(key, next((x.shape for x in given.values()), ()))
        array = np.full((len(values), *shape), np.nan, np.float32)
        for i, value in given.items():
            if value.dtype.kind not in "biuf" or value.size != array[i].size:
                wanted = f"numbers of shape {shape}, as at the first step" if shape else _SCALAR
                raise ValueError(f"the env's info[{key!r}] is {values[i]!r}, but must be {wanted}")
            array[i] = value.reshape(shape)
            self._unseen.discard(key)
        return array


def _refuse(key: str, info: Any) -> None:
    names = [str(name) for name in info if not str(name).startswith("_")]
    raise ValueError(
        f"config has {key!r}, so the env's info needs a finite number for it at every step; it has "
        f"{', '.join(names) or 'no keys'}{'' if key in names else nearest(key, names)}"
    )


@functools.cache
def _absent(count: int) -> NDArray[np.float32]:
    """It is read-only, so all steps can share it."""
    return np.broadcast_to(np.float32(np.nan), count)


def _of_one_env(info: Mapping[str, Any], key: str, i: int, is_last: bool) -> Any:
    """A vector env marks the envs that have an entry. If it has reset one, it has moved them."""
    holder = info["final_info"] if is_last and "final_info" in info else info
    is_given = key in holder and (f"_{key}" not in holder or holder[f"_{key}"][i])
    return (
        (holder[key] if isinstance(holder[key], Mapping) else holder[key][i]) if is_given else None
    )
