"""What `train` reports on episodes that it does not learn from."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import check_number
from jaxrl._helpers.trees import in_pieces
from jaxrl.data import Episodes, OnDisk
from jaxrl.data.episodes import check_episodes
from jaxrl.data.fingerprints import Fingerprint
from jaxrl.data.steps import UNTRIED
from jaxrl.ope import Estimate, Log, catalogue, rules, targets
from jaxrl.ope.catalogue import ESTIMATORS
from jaxrl.ope.problem import Options, Problem, logged_propensities
from jaxrl.types import Box, Discrete, Sampler

# The losses are averaged over an epoch, or over this many batches if that is fewer.
_BATCHES = 64
# A forecast has several numbers for each row and action, so it is for no more actions than this.
_MOST_FORECAST = 1000
_ENDINGS = "", "_low", "_high", "_ratio", "_effective_size"


class HeldOut:
    """Scores a state by its losses and its actions, and by off-policy estimates.

    An algorithm's `forecast` gives the estimates that need no Q. Its own Q lags behind its policy,
    so it would measure little but the number of updates. The others need a Q that is fitted
    afresh, which takes seconds, and so only the one that `keep_best` names is made.

    Args:
        algorithm: The algorithm.
        config: Its config.
        data: The episodes to score.
        given: The argument `held_out` that they were made from.
        learned_from: What the run learns from.
        keep_best: The argument of that name.
    """

    def __init__(
        self,
        algorithm: Any,
        config: Any,
        data: Episodes,
        given: Any,
        learned_from: Fingerprint | None,
        keep_best: str | None,
    ) -> None:
        try:
            self._sampler = algorithm.sampler(config, data)
        except ValueError as error:
            raise ValueError(f"held_out: {error}") from None
        self._algorithm, self.data = algorithm, data
        self._warnings: list[str] = []
        if isinstance(given, Episodes):
            self._warnings = targets.lost_features(given, data)
            for leak in targets.leaks(learned_from, data):
                raise ValueError(f"held_out: {leak}, or give held_out a share, such as 0.2")
        self._forecast = getattr(algorithm, "forecast", None)
        if data.spec.action._mask_size > _MOST_FORECAST:
            self._forecast = None
        self._wanted = _estimate_in(keep_best or "")
        if self._wanted and not self._forecast:  # What it refuses is refused before any training.
            self._problem(rules.Rule.fixed(data.action), config).chosen([self._wanted[1]])

    def __call__(self, state: Any) -> tuple[dict[str, float], list[str]]:
        """Returns entries for a row of history, and the warnings about them."""
        row, warnings = self.losses(state) | self._action_error(state), list(self._warnings)
        for (outcome, name), found in self._estimates(state).items():
            key = name if outcome == "reward" else f"{outcome}/{name}"
            figures = [math.nan] * len(_ENDINGS)
            if found is not None:
                figures = [found.value, found.low, found.high, found.ratio, found.effective_size]
                warnings += found.warnings
            count = len(_ENDINGS) - (not ESTIMATORS[name].is_weighted)
            row |= {key + ending: x for ending, x in zip(_ENDINGS[:count], figures, strict=False)}
        return row, warnings

    def losses(self, state: Any) -> dict[str, float]:
        """The means of those of the update's metrics that are losses."""
        count = min(math.ceil(self.data.steps / getattr(self._sampler, "batch_size", 1)), _BATCHES)
        update = functools.partial(_losses, self._algorithm.update, state)
        each = jax.device_get([update(_batch(self._sampler, i)) for i in range(count)])
        means = {name: float(np.mean([own[name] for own in each])) for name in each[0]}
        return {f"held_out_{name}": value for name, value in ({"loss": math.nan} | means).items()}

    def _action_error(self, state: Any) -> dict[str, float]:
        """How far the policy's actions are from the logged ones, if it acts on one observation."""
        data, policy = self.data, self._algorithm.policy(state)
        space: Any = data.spec.action
        is_plain = data.spec.num_agents is None and isinstance(space, Box | Discrete)
        if not is_plain or data.action is None or jax.tree.leaves(policy.initial_memory()):
            return {}
        if isinstance(space, Discrete):
            error = 1 - targets.chances(policy, data)
        else:
            chosen = targets.asked(policy, data, jax.random.key(0))
            radius = np.where(
                space.bounded & (space.low < space.high), space.high / 2 - space.low / 2, 1
            )
            error = ((chosen - data.action[:, None]) / radius) ** 2
        return {"held_out_action_error": float(error.mean())}

    def _estimates(self, state: Any) -> dict[tuple[str, str], Estimate | None]:
        """By outcome and estimator. None stands for one that is not made."""
        data, found = self.data, dict[tuple[str, str], Estimate | None]()
        if self._forecast is None:
            if self._wanted:
                policy = self._algorithm.policy(state)
                found[self._wanted] = _fitted(self._problem(policy, state.config), self._wanted[1])
            return found
        forecast = functools.partial(_forecast, self._forecast, state)
        outcomes = in_pieces(lambda rows: forecast(data._steps.at(rows)), np.arange(data.steps))
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(outcomes)):
            return found  # It has diverged, of which `train` warns.
        action = data.action - data.spec.action.start  # type: ignore[union-attr]
        fixed = {"action": action, "propensity": logged_propensities(data), "lengths": data.lengths}
        for outcome, arrays in outcomes.items():
            log = Log(**fixed, **arrays, untried=data._extra(UNTRIED))
            given = [name for name, array in vars(log).items() if array is not None]
            for name in catalogue.possible(given, log.lengths.max()):
                needs_q = "model_value" in ESTIMATORS[name].needs
                found[outcome, name] = (
                    None if needs_q else catalogue.resampled(name, log).estimate()
                )
            if self._wanted and self._wanted[0] == outcome and not found.get(self._wanted):
                problem = Problem(rules.Rule.fixed(log.target), data, Options(refits=0))
                problem.reward, problem.discount = log.reward, log.discount
                found[self._wanted] = _fitted(problem, self._wanted[1])
        return found

    def _problem(self, policy: Any, config: Any) -> Problem:
        assert self._wanted is not None
        options = Options(
            discount=float(getattr(config, "discount", 1)),
            time_gaps=getattr(config, "time_gaps", False),
            metric=None if self._wanted[0] == "reward" else self._wanted[0],
            refits=0,
        )
        return Problem(policy, self.data, options)


def _estimate_in(rule: str) -> tuple[str, str] | None:
    """The outcome and the estimator that a key of the history is about, if any."""
    outcome, _, last = rule.partition("evaluation/")[2].rpartition("/")
    names = (name for name in ESTIMATORS if last in [name + ending for ending in _ENDINGS])
    return next(((outcome or "reward", name) for name in names), None)


def _fitted(problem: Problem, name: str) -> Estimate:
    """An estimate from models that are fitted now. One that has not converged is NaN."""
    found = problem.estimates(problem.chosen([name]))[name]
    if problem.has_converged:
        return found.estimate()
    return found.replace(values=found.values * math.nan).estimate()


def split(data: Any, held_out: Any) -> tuple[Any, Episodes]:
    """The episodes to learn from, and those to score, in the same spaces."""
    if isinstance(data, OnDisk):
        check_episodes("with data that is OnDisk, held_out", held_out)
    elif not isinstance(data, Episodes):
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
def _losses(update: Callable[..., Any], state: Any, batch: Any) -> Any:
    return {name: x for name, x in update(state, batch)[1].items() if name.endswith("loss")}


@functools.partial(jax.jit, static_argnums=0)
def _forecast(forecast: Callable[..., Any], state: Any, transitions: Any) -> Any:
    return forecast(state, transitions)
