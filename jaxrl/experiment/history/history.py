"""The rows of a run's history, with all that it takes to read them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jaxrl.experiment.history.sweeps import Members, Point, row_of

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class History:
    """A row for each member and iteration. The members vary fastest.

    Attributes:
        rows: The rows.
        members: Whose they are.
        settings: The stored form of the run's settings.
    """

    rows: Sequence[Row]
    members: Members
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, settings: Mapping[str, Any], rows: Sequence[Row]) -> Self:
        """That of all a run's members. A last iteration that lacks some of them is left out."""
        members = Members(settings["seeds"], settings["sweep"])
        return cls(tuple(rows[: len(rows) - len(rows) % len(members)]), members, settings)

    @property
    def place(self) -> str:
        """The env's name, if there is one."""
        return str(self.settings["env"]["name"]) if "env" in self.settings else "offline data"

    @property
    def title(self) -> str:
        return f"{self.settings['algorithm']['name']} on {self.place}"

    @property
    def unit(self) -> str:
        """The key that the budget counts in: "step" or "episodes"."""
        return str(self.settings["budget"])

    @property
    def unit_name(self) -> str:
        """That unit, for an axis."""
        if self.unit != "step":
            return self.unit
        return "updates" if "data" in self.settings else "env steps"

    @property
    def latest(self) -> list[Row]:
        """The last iteration's rows."""
        return list(self.rows[-len(self.members) :])

    @property
    def failed(self) -> list[dict[str, Any]]:
        """Each member that diverged, with the `step` of the first row that showed it."""
        found = []
        for i, label in enumerate(self.members.labels):
            steps = [row["step"] for row in self.of_member(i) if row.get("diverged")]
            found += [label | {"step": step} for step in steps[:1]]
        return found

    def of_member(self, place: int) -> Sequence[Row]:
        """One member's rows."""
        return self.rows[place :: len(self.members)]

    def select(self, choices: Mapping[str, Any]) -> "History":
        """That of the members with the given seed or values."""
        members, places = self.members.narrowed(choices)
        starts = range(0, len(self.rows), len(self.members))
        rows = tuple(self.rows[start + i] for start in starts for i in places)
        return History(rows, members, self.settings)

    def by_point(self) -> list[tuple[Point, "History"]]:
        """The seeds of each combination of values, by the values that tell it apart."""
        varied = [name for name, values in self.members.values.items() if len(values) > 1]
        seeds, count, found = self.members.seeds, len(self.members), []
        for i, point in enumerate(self.members.points):
            starts = range(i * len(seeds), len(self.rows), count)
            rows = tuple(row for at in starts for row in self.rows[at : at + len(seeds)])
            members = Members(seeds, [point])
            found.append(({x: point[x] for x in varied}, History(rows, members, self.settings)))
        return found


@dataclasses.dataclass(frozen=True)
class JoinedHistory(History):
    """That of a sweep over several programs: the rows of each in turn, which say whose they are.

    Attributes:
        parts: The settings that tell each program apart, and its own History.
    """

    parts: Sequence[tuple[Point, History]]

    @classmethod
    def joining(cls, parts: Sequence[tuple[Point, History]]) -> Self:
        rows = [row | row_of(point) for point, own in parts for row in own.rows]
        points = [point | inner for point, own in parts for inner in own.members.points]
        first = parts[0][1]
        return cls(rows, Members(first.members.seeds, points), first.settings, parts)

    @property
    def latest(self) -> list[Row]:
        return [row for _, own in self._parts() for row in own.latest]

    def of_member(self, place: int) -> Sequence[Row]:
        places = [(own, i) for _, own in self._parts() for i in range(len(own.members))]
        return places[place][0].of_member(places[place][1])

    def by_point(self) -> list[tuple[Point, History]]:
        varied = [name for name, values in self.members.values.items() if len(values) > 1]
        each = [x for _, own in self._parts() for _, x in own.by_point()]
        pairs = zip(self.members.points, each, strict=True)
        return [({name: point[name] for name in varied}, own) for point, own in pairs]

    def _parts(self) -> list[tuple[Point, History]]:
        """With the rows as they are now."""

        def rows_of(point: Point) -> list[Row]:
            return [row for row in self.rows if row_of(point).items() <= row.items()]

        return [(x, dataclasses.replace(own, rows=rows_of(x))) for x, own in self.parts]
