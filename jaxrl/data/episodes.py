"""Offline data in memory."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxrl._helpers.checks import check_choice, check_number, check_size
from jaxrl.data import assembly, columns, frames, labels, recoder, summaries
from jaxrl.data.files.places import Place
from jaxrl.data.files.writers import minari, native
from jaxrl.data.record import Record
from jaxrl.data.steps import UNKNOWN, UNTRIED, Steps
from jaxrl.data.table_rows import TableRows
from jaxrl.data.trajectory import Trajectory
from jaxrl.envs.host.env_sources import origin_of, spec_of
from jaxrl.envs.host.reader import observed_mask
from jaxrl.spaces import check_spec
from jaxrl.types import Box, Discrete, Features, PyTree, Spec, Transition

Endings = int | Literal["terminated", "truncated"]
OutOfBounds = Literal["clip", "keep"]

_FIELDS = [field.name for field in dataclasses.fields(Transition)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Whole episodes, as flat read-only NumPy arrays with a row for each step.

    Make them with `from_arrays`, `from_trajectories`, `jaxrl.collect` or `jaxrl.data.load`. No
    method changes them: each returns new Episodes. `len` counts episodes, indexing selects,
    and `print` gives a summary.

    Attributes:
        spec: The spaces: an env's, if it was given, and otherwise those that the data suggests.
        lengths: Each episode's steps.
        undecided: For each episode, whether its source could not tell a termination from a time
            limit. See `with_endings`.
    """

    spec: Spec
    lengths: NDArray[np.int64]
    undecided: NDArray[np.bool_]
    _steps: Steps
    _inferred: bool
    _kept: bool = False
    _notes: tuple[str, ...] = ()
    _warnings: tuple[str, ...] = ()
    _origin: str | None = None
    _table: TableRows | None = None
    _name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self._steps, Steps):
            raise TypeError("make Episodes with Episodes.from_arrays or Episodes.from_trajectories")
        for array in jax.tree.leaves((self.lengths, self.undecided, self._steps)):
            array.flags.writeable = False

    @staticmethod
    def from_arrays(
        *,
        observation: PyTree,
        action: ArrayLike | None = None,
        reward: ArrayLike | None = None,
        next_observation: PyTree = None,
        final_observation: PyTree = None,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        env: Any = None,
        out_of_bounds: OutOfBounds | None = None,
        **others: PyTree,
    ) -> "Episodes":
        """Copies arrays that hold the steps of one episode after another.

        Args:
            observation: An array, or a dict or tuple of arrays.
            action: Floats, or for each row an integer or a label. Text is labels, and so are
                integers with wide gaps, such as 10, 20 and 50: the spec has them as its `names`,
                and the data their positions.
            reward: One number per row.
            next_observation: Each step's true successor.
            final_observation: In its place, the observation after each episode's last step.
            terminated: Where an episode really ended.
            truncated: Where one was cut short. So is any that ends with neither flag.
            lengths: Each episode's steps. Without it, episodes end at the flags, and at the last
                row. Without `terminated`, how they ended is `undecided`.
            env: An env or a Spec, as for `with_spec`.
            out_of_bounds: Likewise.
            **others: Further fields of a Transition, such as `mask`, `log_prob` and `extras`.
        """
        if unknown := sorted(others.keys() - _FIELDS):
            hint = "; a Spec goes in as env" * ("spec" in unknown)
            raise TypeError(
                f"{unknown[0]} is not a field of a Transition: {', '.join(_FIELDS)}{hint}"
            )
        rows = Transition(
            observation=observation,
            action=action,
            reward=reward,
            next_observation=next_observation,
            terminated=terminated,
            truncated=truncated,
            **others,
        )
        if env is None and out_of_bounds is not None:
            raise ValueError("out_of_bounds needs env")
        spec = None if env is None else spec_of(env)
        data = build_labelled(rows, lengths, final_observation, spec=spec, copy=True)
        if spec is None:
            return data
        return data.with_spec(spec, out_of_bounds=out_of_bounds)._replace(_origin=origin_of(env))

    @staticmethod
    def from_trajectories(trajectories: Iterable[Trajectory], *, env: Any = None) -> "Episodes":
        """Takes what `jaxrl.run_episode` returns, one for each episode, and any env or Spec."""
        parts = []
        for i, trajectory in enumerate(trajectories):
            if not isinstance(trajectory, Trajectory):
                raise TypeError(
                    f"trajectories[{i}] is a {type(trajectory).__name__}, not a Trajectory"
                )
            if not trajectory:
                raise ValueError(f"trajectories[{i}] has no steps")
            parts.append(trajectory.transitions)
        _check_alike("trajectories", parts)
        lengths = [columns.count(part) for part in parts]
        data = build(columns.join(parts), lengths, spec=None if env is None else spec_of(env))
        return data._replace(_origin=origin_of(env))

    @staticmethod
    def concatenate(parts: Iterable["Episodes"]) -> "Episodes":
        """Joins datasets with the same fields; but a missing `log_prob` becomes NaN.

        A spec that came from an env holds for all.
        """
        parts = list(parts)
        for i, part in enumerate(parts):
            check_episodes(f"parts[{i}]", part)
        specs = list(dict.fromkeys(part.spec for part in parts if not part._inferred))
        if len(specs) > 1:
            raise ValueError(
                f"parts have different specs, {specs[0]} and {specs[1]}; use with_spec"
            )
        parts = [part.with_spec(specs[0]) if specs and part._inferred else part for part in parts]
        parts, named = (parts, None) if specs else _under_all_names(parts)
        origins = {part._origin for part in parts}
        if any(part._steps.rows.log_prob is not None for part in parts):
            parts = [part._with_log_prob() for part in parts]
        if marks := [own for part in parts if (own := part._extra(UNTRIED)) is not None]:
            parts = [part._with_untried(marks[0].shape[1:]) for part in parts]
        _check_alike("parts", [part._steps.rows for part in parts])
        steps = Steps.join([part._steps for part in parts])
        return Episodes(
            specs[0] if specs else named or assembly.infer_spec(steps),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.undecided for part in parts]),
            steps,
            _inferred=not specs,
            _kept=all(
                p._kept or not assembly.beyond_bounds(p.action, p.spec.action) for p in parts
            ),
            _origin=origins.pop() if len(origins) == 1 else None,
            _table=TableRows.join([p._rows for p in parts])
            if any(p._table for p in parts)
            else None,
        )

    @property
    def steps(self) -> int:
        """The number of rows."""
        return len(self._steps.link)

    @functools.cached_property
    def starts(self) -> NDArray[np.int64]:
        """Each episode's first row."""
        starts = np.cumsum(self.lengths) - self.lengths
        starts.flags.writeable = False
        return starts

    @property
    def observation(self) -> PyTree:
        """What was seen before each step."""
        return self._steps.rows.observation

    @property
    def action(self) -> Any:
        """Each step's action, or None if the data has none."""
        return self._steps.rows.action

    @property
    def reward(self) -> Any:
        """Each step's reward, or None if the data has none."""
        return self._steps.rows.reward

    @property
    def terminated(self) -> Any:
        """True at the last step of each episode that is known to have really ended."""
        return self._steps.rows.terminated

    @property
    def truncated(self) -> Any:
        """True at the last step of every other episode, and where both happened at once."""
        return self._steps.rows.truncated

    @property
    def mask(self) -> Any:
        """The actions that were legal at each step, or None."""
        return self._steps.rows.mask

    @property
    def log_prob(self) -> Any:
        """The acting policy's log-probability of each action, or None."""
        return self._steps.rows.log_prob

    @property
    def extras(self) -> PyTree:
        """Any further arrays, such as a table's `metrics`."""
        return self._steps.rows.extras

    @property
    def has_next(self) -> Any:
        """Whether each step's next observation is known. Many files lack an episode's last."""
        return self._steps.link != UNKNOWN

    @property
    def transitions(self) -> Transition:
        """A copy of all steps. An unknown next observation repeats the observation."""
        return self._steps.at(np.arange(self.steps))

    @functools.cached_property
    def returns(self) -> NDArray[np.float64]:
        """Each episode's sum of rewards."""
        returns = np.add.reduceat(self._rewards(), self.starts, dtype=np.float64)
        returns.flags.writeable = False
        return returns

    def returns_to_go(self, discount: float = 1.0) -> NDArray[np.float64]:
        """For each step, the discounted sum of its episode's rewards from there on."""
        check_number("discount", discount, 0, 1)
        sums = self._rewards().astype(np.float64)
        left = np.repeat(self.starts + self.lengths, self.lengths) - np.arange(self.steps)
        span = 1  # Each pass doubles the steps that a sum spans, and no sum leaves its episode.
        while span < self.lengths.max():
            sums[:-span] += np.where(left[:-span] > span, float(discount) ** span * sums[span:], 0)
            span *= 2
        return sums

    def statistics(self) -> dict[str, Any]:
        """The mean and population standard deviation of observations, actions, returns and lengths.

        The keys are `observation_mean`, `observation_std`, `action_mean`, and so on.
        """
        found = {}
        returns = None if self.reward is None else self.returns
        named = {"observation": self.observation, "action": self.action, "return": returns}
        for name, column in (named | {"length": self.lengths}).items():
            if column is not None:
                arrays, structure = jax.tree.flatten(column)
                means, stds = zip(*map(columns.mean_and_std, arrays), strict=True)
                found[f"{name}_mean"] = jax.tree.unflatten(structure, means)
                found[f"{name}_std"] = jax.tree.unflatten(structure, stds)
        return found

    def select(self, episodes: int | slice | ArrayLike) -> "Episodes":
        """Some episodes, by their numbers, a slice, or a boolean for each. The spec stays."""
        try:
            index: Any = episodes if isinstance(episodes, slice) else np.asarray(episodes)
            chosen = np.arange(len(self))[index].ravel() if np.size(index) else np.arange(0)
        except IndexError as error:
            raise IndexError(f"episodes must select among {len(self)} episodes: {error}") from None
        if not len(chosen):
            raise ValueError("episodes selects no episode")
        lengths = self.lengths[chosen]
        shifts = self.starts[chosen] - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        return self._replace(
            lengths=lengths,
            undecided=self.undecided[chosen],
            _steps=self._steps.select(rows),
            _table=self._table and self._table.select(rows),
            _notes=(),
            _warnings=(),
        )

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Episodes", "Episodes"]:
        """That share of the episodes, drawn at random, and the rest. Each has at least one."""
        check_number("fraction", fraction, high=1, above=0)
        check_size("seed", seed, low=0)
        if len(self) < 2 or fraction == 1:
            raise ValueError(f"fraction {fraction} of {len(self)} episodes leaves one side empty")
        size = min(max(round(fraction * len(self)), 1), len(self) - 1)
        chosen = np.random.default_rng(seed).permutation(len(self)) < size
        return self.select(chosen), self.select(~chosen)

    def top(self, fraction: float) -> "Episodes":
        """The best episode, and the next best while they hold at most that share of the steps."""
        check_number("fraction", fraction, high=1, above=0)
        if fraction == 1:
            return self
        order = np.argsort(self.returns, kind="stable")[::-1]
        fitting = np.count_nonzero(np.cumsum(self.lengths[order]) <= int(fraction * self.steps))
        return self.select(np.sort(order[: max(fitting, 1)]))

    def delayed(self) -> "Episodes":
        """Moves each episode's rewards onto its last step."""
        reward = np.zeros_like(self._rewards())
        reward[self._ends] = self.returns
        return self._with_rows(reward=reward)

    def without_actions(self) -> "Episodes":
        """Keeps what an onlooker has: the observations, and how each episode ended."""
        gone = dict.fromkeys(["action", "reward", "mask", "next_mask", "log_prob"])
        spec = dataclasses.replace(self.spec, action=columns.NO_ACTIONS, masked=False)
        return self._with_rows(**gone)._replace(spec=spec, _inferred=not spec.agent_shape)

    def with_endings(self, endings: Endings) -> "Episodes":
        """Decides how the `undecided` episodes ended.

        Args:
            endings: "terminated", "truncated", or the env's time limit in steps: an episode that
                reached it was truncated, and a shorter one terminated.
        """
        check_endings(endings)
        if isinstance(endings, str):
            cut = np.full(len(self), endings == "truncated")
        else:
            cut = self.lengths >= endings
            if (episode := columns.first(self.undecided & (self.lengths > endings))) is not None:
                raise ValueError(
                    f"endings gives a time limit of {endings}, but episode {episode} has "
                    f"{self.lengths[episode]} steps (only jaxrl.data.load splits episodes)"
                )
        terminated, truncated = self.terminated.copy(), self.truncated.copy()
        rows, cut = self._ends[self.undecided], cut[self.undecided]
        terminated[rows], truncated[rows] = ~cut, cut
        decided = self._with_rows(terminated=terminated, truncated=truncated)
        return decided._replace(undecided=np.zeros(len(self), bool))

    def with_spec(self, env: Any, *, out_of_bounds: OutOfBounds | None = None) -> "Episodes":
        """Takes an env's spaces in place of those that the data has. A table's are matched by name.

        Args:
            env: An env in any form that `train` takes, or a Spec.
            out_of_bounds: "clip" or "keep" actions beyond the bounds. Without it they are an error,
                unless they were kept for these bounds before.
        """
        check_choice("out_of_bounds", out_of_bounds, (None, "clip", "keep"))
        spec = recoder.adopted(self.spec, spec_of(env)._for_data())
        kept = out_of_bounds == "keep" or (self._kept and spec.action == self.spec.action)
        origin = origin_of(env) or (self._origin if spec == self.spec else None)
        data = self._moved(spec)._replace(_inferred=False, _kept=kept, _origin=origin)
        if out_of_bounds == "clip" and isinstance(spec.action, Box) and data.action is not None:
            return data._with_rows(action=np.clip(data.action, spec.action.low, spec.action.high))
        if not kept and (fact := assembly.beyond_bounds(data.action, spec.action)):
            raise ValueError(f"{fact}. {summaries.CLIP_OR_KEEP}")
        return data

    def save(self, path: Place, *, format: Literal["jaxrl", "minari"] = "jaxrl") -> None:
        """Writes the data so that it appears whole, or not at all. `jaxrl.data.load` reads it.

        Args:
            path: An `.npz` file, which replaces only one of its own; or for Minari, a new folder.
            format: jaxrl's own, which is an `.npz` archive, or Minari's.
        """
        check_choice("format", format, ("jaxrl", "minari"))
        (native if format == "jaxrl" else minari).write(self._record, path)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each step, in which features and actions have their labels.

        Its index, `table_row`, is each step's position in the table that it was loaded from.
        """
        return frames.of_episodes(self._record)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, episodes: int | slice | ArrayLike) -> "Episodes":
        return self.select(episodes)

    def __iter__(self) -> Iterator["Episodes"]:
        return map(self.select, range(len(self)))

    def __repr__(self) -> str:
        return summaries.describe(self._record, None if self.reward is None else self.returns)

    def _repr_html_(self) -> str:
        return summaries.as_html(self._record, None if self.reward is None else self.returns)

    @property
    def _record(self) -> Record:
        return Record(*(getattr(self, field.name) for field in dataclasses.fields(self)))

    @property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths) - 1

    @property
    def _rows(self) -> TableRows:
        return self._table or TableRows.in_order(self.steps)

    def _rewards(self) -> NDArray[np.float32]:
        if self.reward is None:
            raise ValueError("the data has no rewards, and so no returns")
        return np.asarray(self.reward)

    def _replace(self, **changes: Any) -> "Episodes":
        return dataclasses.replace(self, **changes)

    def _moved(self, spec: Spec) -> "Episodes":
        steps, warnings = recoder.recoded(self._steps, self.spec, spec)
        steps = assembly.conform(steps, spec)
        return self._replace(spec=spec, _steps=steps, _warnings=(*self._warnings, *warnings))

    def _with_masks(self) -> "Episodes":
        """For an env with masks, data that has none takes its observations', or allows all."""
        if not self.spec.masked or self.mask is not None or self.action is None:
            return self
        shape = self.steps, *self.spec.agent_shape, self.spec.action._mask_size
        mask = following = np.ones(shape, bool)
        if (observed := observed_mask(self.spec, self.observation)) is not None:
            mask, following = observed, observed_mask(self.spec, self.transitions.next_observation)
        following = self.spec.action._allowed(following)
        return self._with_rows(mask=mask, next_mask=following)

    def _extra(self, key: str) -> Any:
        return self.extras.get(key) if isinstance(self.extras, dict) else None

    def _with_extra(self, key: str, value: Any) -> "Episodes":
        """With one of a dict of extras replaced, or with None left out."""
        if not isinstance(self.extras, dict | None):
            return self
        extras = (self.extras or {}) | {key: value}
        return self._with_rows(extras={k: x for k, x in extras.items() if x is not None} or None)

    def _with_untried(self, shape: tuple[int, ...]) -> "Episodes":
        if self._extra(UNTRIED) is not None:
            return self
        return self._with_extra(UNTRIED, np.zeros((self.steps, *shape), bool))

    def _with_log_prob(self) -> "Episodes":
        if self._steps.rows.log_prob is not None:
            return self
        shape = self.steps, *self.spec.agent_shape
        return self._with_rows(log_prob=np.full(shape, np.nan, np.float32))

    def _with_rows(self, **changes: Any) -> "Episodes":
        return self._replace(_steps=self._steps.replace(rows=self._steps.rows.replace(**changes)))


def build(
    rows: Transition,
    lengths: Any = None,
    final_observation: PyTree = None,
    *,
    spec: Spec | None = None,
    copy: bool = False,
) -> Episodes:
    """`Episodes.from_arrays`, for arrays that need no copy, and a spec known to be theirs."""
    if spec is not None:
        check_spec(spec)
        spec = spec._for_data()
    rows = assembly.with_team_reward(rows)
    steps, lengths = assembly.assemble(rows, lengths, final_observation, spec, copy=copy)
    undecided = np.full(len(lengths), rows.terminated is None)
    if rows.terminated is None and rows.truncated is not None:
        undecided &= ~np.ravel(rows.truncated)[np.cumsum(lengths) - 1].astype(bool)
    spaces = spec or assembly.infer_spec(steps)
    return Episodes(spaces, lengths, undecided, assembly.conform(steps, spaces), spec is None)


def build_labelled(
    rows: Transition,
    lengths: Any = None,
    final_observation: PyTree = None,
    *,
    spec: Spec | None = None,
    copy: bool = False,
) -> Episodes:
    """Like `build`, for users' actions, which may be labels."""
    rows, action = labels.encode(rows, spec)
    if action is not None and spec is not None:
        spec = labels.with_found(spec, action)
    data = build(rows, lengths, final_observation, spec=spec, copy=copy)
    if action is None:
        return data
    return data._replace(spec=labels.with_found(data.spec, action))


def check_episodes(name: str, data: Any) -> None:
    """Checks an argument that should be Episodes."""
    if not isinstance(data, Episodes):
        raise TypeError(
            f"{name} must be jaxrl.data.Episodes, such as jaxrl.data.load(path) gives; got "
            f"{type(data).__name__}"
        )


def check_endings(endings: Any) -> None:
    """Checks an argument named `endings`."""
    if isinstance(endings, str):
        check_choice("endings, unless it is a time limit,", endings, ("terminated", "truncated"))
    else:
        check_size("endings", endings)


def _under_all_names(parts: list[Episodes]) -> tuple[list[Episodes], Spec | None]:
    """The parts in one spec, if their features or actions have names, which cannot be inferred."""
    if any(isinstance(part.spec.observation, Features) for part in parts):
        spec = functools.reduce(recoder.widened, [part.spec for part in parts])
        return [part._moved(spec) for part in parts], spec
    found: list[str] = []
    for part in parts:
        space = part.spec.action
        if type(space) is not Discrete or part.action is None or part.mask is not None:
            return parts, None
        found += space.names or map(str, np.unique(part.action))
    if not parts:
        return parts, None
    spec = functools.reduce(recoder.widened, [part.spec for part in parts])
    space = labels.united(found)
    is_unordered = labels.need_order(space) and any(
        part.spec._is_unordered or part.spec.action != space for part in parts
    )
    spec = dataclasses.replace(spec, action=space, _is_unordered=is_unordered)
    if not any(getattr(x.action, "names", None) for x in [spec, *(part.spec for part in parts)]):
        return parts, None
    return [part._replace(spec=labels.spelled_out(part.spec))._moved(spec) for part in parts], spec


def _check_alike(name: str, parts: Sequence[Transition]) -> None:
    if not parts:
        raise ValueError(f"{name} is empty")
    wanted = columns.form(parts[0])
    for i, part in enumerate(map(columns.form, parts)):
        for field in _FIELDS:
            if getattr(part, field) != getattr(wanted, field):
                raise ValueError(
                    f"{name}[{i}] has {getattr(part, field)} for its {field}, but {name}[0] has "
                    f"{getattr(wanted, field)}"
                )
