"""`jaxrl.train`: its arguments and their defaults."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl._helpers.checks import suggesting
from jaxrl.data import Episodes
from jaxrl.experiment.engine import programs
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.engine.schedules import Schedule
from jaxrl.experiment.engine.scorer import Evaluator
from jaxrl.experiment.run import Run
from jaxrl.loggers import Logger
from jaxrl.loops.offline import Data
from jaxrl.loops.opponents import Opponent


@suggesting
def train(
    algorithm: Any,
    *,
    env: Any = None,
    data: Data | None = None,
    opponent: Opponent | None = None,
    config: Any = None,
    tuned: bool = True,
    adapt: bool = True,
    steps: int | None = None,
    episodes: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    sweep: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    schedules: Mapping[str, Schedule] | None = None,
    state: Any = None,
    prefill: Episodes | None = None,
    prior: Episodes | None = None,
    prior_share: float | None = None,
    out: str | os.PathLike[str] | None = None,
    allow_edits: bool = False,
    num_envs: int | None = None,
    warmup: int | None = None,
    update_every: int | None = None,
    num_updates: int | None = None,
    stream: bool | None = None,
    held_out: Episodes | float | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Any = None,
    eval_opponent: Opponent | None = None,
    eval_max_steps: int = 100_000,
    info_keys: Sequence[str] = (),
    target_returns: Sequence[float] = (),
    evaluators: Mapping[str, Evaluator] | None = None,
    callbacks: Sequence[Callable[[Run], Any]] = (),
    loggers: Sequence[Logger] = (),
    checkpoint_every: int | None = None,
    keep_best: str | None = None,
    keep_at: Sequence[int] = (),
    patience: int | None = None,
    devices: Sequence[Any] | None = None,
    split_batch: bool | None = None,
    workers: int | None = None,
    quick_start: bool = True,
    progress: bool = True,
) -> Run:
    """Trains an algorithm in an env or on data, with evaluation, history and checkpoints.

    Args:
        algorithm: A module such as `jaxrl.algorithms.dqn`, or your own.
        env: A functional env; a gymnasium env, vector env or factory; or an id. With `data` it is
            optional: it gives the data its spaces, and is used for evaluation alone.
        data: Episodes to learn from, a dict of them, or `jaxrl.data.OnDisk`.
        opponent: In a two-player game, "random", a Policy or a function to learn against, from
            both sides. Without one, the algorithm plays itself.
        config: The algorithm's `Config`, or a dict of its settings. Those that you leave out
            follow the env and the budget, or any tuned settings for that env.
        tuned: Whether to use the tuned settings for this env, if there are any. They cover the
            config, `steps` and the loop's settings, and their schedules follow the budget.
        adapt: Whether, where none are used, the discount follows the env's time limit, and the
            schedules, the buffer and the loop's settings follow the budget; and whether a learner
            of logs chooses some settings on held-out episodes.
        steps: The total per seed of env steps, summed over envs; or with `data`, of updates. With
            the same `out`, the same call resumes and a larger total continues. `logged_dqn` and
            `bandit` have a budget that suits the data.
        episodes: A total of episodes per seed, in place of `steps`. Each episode then gets a row
            of history, and `eval_every` and `checkpoint_every` count episodes.
        epochs: With `data`, a total of passes over it, in place of `steps`. `eval_every`, which is
            then 1 by default, and `checkpoint_every` count epochs.
        seed: The first seed.
        seeds: How many seeds train at once: `seed`, `seed + 1`, and so on.
        sweep: Lists of values for some settings, of which each combination trains on every seed;
            or a list of dicts, which are the combinations. A JAX env's are named as in
            "env.gravity". Numbers share a compiled program, and sizes and switches get one each.
        schedules: For numbers of the config or of a JAX env, a JAX function of the steps, such as
            optax's; or a dict from some steps to values, between which it is linear.
        state: A trained state to start from, such as `run.state`. Its config is the default.
            One of `bc`'s starts the actor of `ppo` or `sac`, which keep their tuned settings.
        prefill: Episodes to put in the replay buffer before the first step.
        prior: Episodes from which a share of every batch is drawn, for as long as the run lasts.
        prior_share: That share; by default a half.
        out: The folder for the settings, history and checkpoint. Without it nothing is written.
        allow_edits: Whether a run goes on although your own code, or its env's arguments or
            wrappers, have changed. By default that is refused, as its history would mix both.
        num_envs: See `jaxrl.loops.Online`. A vector env has its own.
        warmup: See `jaxrl.loops.Online`.
        update_every: See `jaxrl.loops.Online`.
        num_updates: See `jaxrl.loops.Online`.
        stream: See `jaxrl.loops.Offline`.
        held_out: Episodes to score after each iteration, or the share of `data` to set aside for
            that. They give a loss, and off-policy estimates if the algorithm has `forecast`.
        eval_every: The steps of an iteration, after which come evaluation, a row of history
            per seed, and the callbacks. By default a twentieth of `steps`; and then, unless there
            are `callbacks` or `keep_best`, evaluation in a gymnasium env keeps to a tenth of the
            budget, or to the last round if that is more.
        eval_episodes: The episodes of each evaluation, without exploration; 0 for none.
        eval_env: The env to evaluate in, in any form that `env` takes; by default one like `env`,
            if another can be made.
        eval_opponent: The one to evaluate against; by default `opponent`, or else "random". The
            history has the shares of `evaluation/wins`, `evaluation/draws` and `evaluation/losses`.
        eval_max_steps: Where an episode of evaluation is cut.
        info_keys: Numbers in the env's `info`, or in a functional env's extras. They go to each
            Transition's `extras`, and their values at the ends of episodes to the history, as
            `training/<key>_mean` and `evaluation/<key>_mean`. `is_success` is logged unasked.
        target_returns: For a policy that takes a `target_return`, those to evaluate. Each gives
            `evaluation/target_<R>_return_mean` and the like.
        evaluators: Functions by name, each called as `function(state, key)` for every seed. A
            number is logged as `evaluation/<name>`, and a dict's entries as `evaluation/<key>`.
        callbacks: Functions of the Run so far. One that returns True stops the training.
        loggers: Where rows of history also go: see `jaxrl.loggers`.
        checkpoint_every: The steps between checkpoints; by default one each minute. One is
            also written when training ends, or is stopped by an error, Ctrl-C or SIGTERM.
        keep_best: A key of the history, by which each seed's best state is kept as `run.best`.
            Returns, successes and estimates are best high, and losses and errors low. Any other
            key needs "max:" or "min:" before it.
        keep_at: Steps at which the state is kept, as `run.checkpoints`; or epochs or episodes, if
            the budget is in those. Each is kept at the first evaluation at or after it.
        patience: With `keep_best`, training stops once no seed has beaten its best in this many
            evaluations.
        devices: Those to spread the seeds over; by default all of `jax.devices()`.
        split_batch: With more devices than seeds, whether several share each one's envs, replay
            and batches. By default they do if that leaves each 512 rows of a batch, or envs.
        workers: How many processes step gymnasium envs beside this one; 0 for none. By default, as
            many as pay, judged by the first steps. The results are the same.
        quick_start: Whether a small run on a CPU begins on code that compiles quickly and runs
            slowly, which costs about a second. Turn it off where the programs are compiled already.
        progress: Whether to show a progress bar.

    Raises:
        OSError: In a script, if the last checkpoint could not be written. Its `run` is the Run.
    """
    return programs.train(Arguments(**locals()))
