"""What `train` reports on episodes that it does not learn from."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import check_number
from jaxrl._helpers.trees import in_pieces
from jaxrl.data import Episodes
from jaxrl.data.episodes import check_episodes
from jaxrl.ope import Log, catalogue
from jaxrl.ope.evaluation import logged_propensities
from jaxrl.ope.targets import lost_features
from jaxrl.types import Sampler

# The loss is averaged over an epoch, or over this many batches if that is fewer.
_BATCHES = 64


class HeldOut:
    """Scores a state by its loss, and by off-policy estimates if its algorithm has `forecast`."""

    def __init__(self, algorithm: Any, config: Any, data: Episodes, given: Any) -> None:
        """`given` is the argument `held_out` that `data` was made from."""
        try:
            self._sampler = algorithm.sampler(config, data)
        except ValueError as error:
            raise ValueError(f"held_out: {error}") from None
        self._update, self._data = algorithm.update, data
        self._doubts = lost_features(given, data) if isinstance(given, Episodes) else []
        self._forecast = getattr(algorithm, "forecast", None)

    def __call__(self, state: Any) -> tuple[dict[str, float], list[str]]:
        """Returns entries for a row of history, and the doubts about them."""
        count = min(math.ceil(self._data.steps / getattr(self._sampler, "batch_size", 1)), _BATCHES)
        losses = [_loss(self._update, state, _batch(self._sampler, i)) for i in range(count)]
        row = {"held_out_loss": float(np.mean(losses))}
        doubts = list(self._doubts)
        for outcome, log in self._logs(state).items():
            prefix = "" if outcome == "reward" else f"{outcome}/"
            given = [name for name, array in vars(log).items() if array is not None]
            for name in catalogue.possible(given, log.lengths.max()):
                found = catalogue.ESTIMATORS[name].function(log)
                row[prefix + name] = found.value
                for figure in ("low", "high", "ratio"):
                    row[f"{prefix}{name}_{figure}"] = getattr(found, figure)
                if "propensity" in catalogue.ESTIMATORS[name].needs:
                    row[f"{prefix}{name}_effective_size"] = found.effective_size
                doubts += found.warnings
        return row, doubts

    def _logs(self, state: Any) -> Mapping[str, Log]:
        if self._forecast is None:
            return {}
        data, forecast = self._data, functools.partial(_forecast, self._forecast, state)
        outcomes = in_pieces(lambda rows: forecast(data._steps.at(rows)), np.arange(data.steps))
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(outcomes)):
            return {}  # It has diverged, of which `train` warns.
        action = data.action - data.spec.action.start  # type: ignore[union-attr]
        fixed = {"action": action, "propensity": logged_propensities(data), "lengths": data.lengths}
        return {name: Log(**fixed, **own) for name, own in outcomes.items()}


def split(data: Any, held_out: Any) -> tuple[Episodes, Episodes]:
    """The episodes to learn from, and those to score, in the same spaces."""
    if not isinstance(data, Episodes):
        raise ValueError("held_out needs data that is Episodes, and not a dict")
    if isinstance(held_out, Episodes):
        try:
            return data, held_out.with_spec(data.spec, out_of_bounds="keep")
        except ValueError as error:
            raise ValueError(f"held_out does not fit data: {error}") from None
    if not isinstance(held_out, int | float | np.floating):
        check_episodes("held_out, unless it is a share of the episodes,", held_out)
    check_number("held_out", held_out, above=0)
    if held_out >= 1 or len(data) < 2:
        raise ValueError(f"held_out is {held_out} of {len(data)} episodes, which leaves none")
    scored, learned = data.split(held_out)
    return learned, scored


def _batch(sampler: Sampler, step: int) -> Any:
    """Gathered on the host, where the episodes stay."""
    return sampler.gather(jax.device_get(sampler.draw(jax.random.key(0), step)))


@functools.partial(jax.jit, static_argnums=0)
def _loss(update: Callable[..., Any], state: Any, batch: Any) -> Any:
    return update(state, batch)[1].get("loss", jnp.nan)


@functools.partial(jax.jit, static_argnums=0)
def _forecast(forecast: Callable[..., Any], state: Any, transitions: Any) -> Any:
    return forecast(state, transitions)
