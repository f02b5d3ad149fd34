"""Games against opponents: evaluating, training, recording and rating."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxrl
from jaxrl import cli
from jaxrl.algorithms import dqn
from jaxrl.experiment import ratings
from tests.games import MOVES, HostTwice, Twice, exact_q
from tests.helpers import RAW, TINY, assert_identical, member, timeless, train

BOTH = pytest.mark.parametrize("env", [Twice(), HostTwice], ids=["compiled", "host"])


def playing(*actions):
    """The policy that takes these actions in the four positions."""
    return jaxrl.Policy.from_function(lambda position: jnp.array(actions)[position])


BEST = playing(*exact_q(1).argmax(1).tolist())


def outcome(ours, theirs, starts):
    """By a plain loop, what a game between two lists of actions earns the first."""
    position, is_ours, total = 0, starts, 0
    while position is not None:
        reward, position, passes = MOVES[position][(ours if is_ours else theirs)[position]]
        total, is_ours = total + (reward if is_ours else -reward), is_ours != passes
    return total


@BOTH
@pytest.mark.tiers(quick=2)
@pytest.mark.parametrize("theirs", [(0, 1, 0, 1), (1, 0, 0, 0)], ids=["ends it alone", "replies"])
def test_a_policy_takes_each_side_in_turn(env, theirs):
    ours = 1, 0, 1, 0
    played = jaxrl.evaluate(env, playing(*ours), opponent=playing(*theirs), episodes=6)
    expected = [outcome(ours, theirs, starts) for starts in [True, False] * 3]
    np.testing.assert_array_equal(played.returns, expected)
    shares = [np.mean(np.sign(expected) == sign) for sign in (1, 0, -1)]
    assert [played.wins, played.draws, played.losses] == shares


@pytest.mark.slow
def test_against_an_opponent_it_learns_the_best_reply():
    config = dqn.Config(hidden=(), learning_rate=0.02, epsilon_end=1.0, target_period=10, **RAW)
    options = {"config": config.replace(discount=1.0), "steps": 4000, "num_envs": 8}
    run = train(env=Twice(), opponent=playing(1, 0, 0, 0), eval_every=4000, **options)
    # From 0, action 0 keeps the turn, for 0.5 and their −1. After action 1 they lose 1 as well.
    found = dqn.q_values(member(run.state, 0), np.arange(1))
    np.testing.assert_allclose(found, [[1.5, 1.25]], atol=0.01)
    assert run.latest[0]["evaluation/wins"] == 1


@BOTH
@pytest.mark.slow
def test_a_run_keeps_its_opponents_and_its_history_has_the_outcomes(env, tmp_path):
    options = {"env": env, "eval_opponent": BEST, "steps": 100}
    first = train(out=tmp_path, **options)
    assert sum(first.latest[0][f"evaluation/{x}"] for x in ("wins", "draws", "losses")) == 1
    with pytest.raises(ValueError, match="opponent"):
        train(out=tmp_path, **options | {"opponent": "random", "steps": 200})
    with pytest.raises(ValueError, match="cannot change between self-play and an opponent"):
        first.fork(opponent="random", steps=200)
    with pytest.raises(TypeError, match="eval_opponent is needed again"):
        jaxrl.load(tmp_path).resume(env=env, steps=200)
    if env is not HostTwice:  # An env on the host starts its episodes anew.
        resumed = jaxrl.load(tmp_path).resume(**options | {"steps": 200})
        whole = train(**options | {"steps": 200})
        assert_identical(resumed.state, whole.state)
        assert timeless(resumed.history) == timeless(whole.history)


def test_what_is_no_such_game_is_refused():
    with pytest.raises(ValueError, match="opponent needs a game in which two players take turns"):
        train(opponent="random")
    with pytest.raises(TypeError, match=r'opponent must be "random".*got \'self\''):
        train(env=Twice(), opponent="self")
    other = dqn.policy(dqn.init(jax.random.key(0), jaxrl.envs.make("CartPole-v1").spec, TINY))
    with pytest.raises(ValueError, match="opponent is a policy for"):
        jaxrl.evaluate(Twice(), BEST, opponent=other)
    with pytest.raises(ValueError, match="one player must lose what the other earns"):
        jaxrl.evaluate(lambda: HostTwice(shared=True), BEST)
    with pytest.raises(ValueError, match="whose opening cannot be random on the host"):
        jaxrl.round_robin({"first": lambda position: 0}, env=HostTwice)


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
def test_an_opponents_illegal_move_is_no_win():
    env, stubborn = "pgx/tic_tac_toe", lambda board: jnp.int32(0)
    with pytest.raises(ValueError, match=r"100 of 100 games have a return of NaN. An illegal"):
        jaxrl.evaluate(env, jaxrl.random_policy(env), opponent=stubborn)
    with pytest.warns(RuntimeWarning, match=r"a reward of nan. An illegal move by the opponent"):
        run = train(env=env, opponent=stubborn, steps=100)
    assert run.latest[0]["diverged"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@jax.numpy_rank_promotion("allow")
def test_pgx_and_pettingzoo_agree_on_tic_tac_toe(tmp_path):
    theirs = pytest.importorskip("pettingzoo.classic.tictactoe_v3").env
    for env in ("pgx/tic_tac_toe", theirs):
        played = jaxrl.evaluate(env, jaxrl.random_policy(env), episodes=600)
        # At random, the first player wins 737 games of 1,260, and the second 363.
        shares = [np.mean(played.returns[side::2] > 0) for side in (0, 1)]
        np.testing.assert_allclose(shares, [737 / 1260, 363 / 1260], atol=0.08)
    image, env = pytest.importorskip("PIL.Image"), "pgx/tic_tac_toe"
    (game,) = jaxrl.record(env, jaxrl.random_policy(env), tmp_path / "game.gif", opponent="random")
    with image.open(tmp_path / "game.gif") as frames:
        assert frames.n_frames in (2 * len(game), 2 * len(game) + 1), "it shows both sides' moves"


def test_ratings_are_the_likeliest():
    scores = np.array([[0.5, 0.3, 0.0], [0.7, 0.5, 0.4], [1.0, 0.6, 0.5]])

    def surprise(others):
        elo = np.append(0, others)
        return np.sum((20 * scores + 0.5) * np.log1p(10 ** ((elo[None] - elo[:, None]) / 400)))

    found = optimize.minimize(surprise, [0, 0], method="Nelder-Mead", options={"xatol": 1e-4}).x
    np.testing.assert_allclose(ratings.fit(scores, 20)[0], [0, *found], atol=0.01)


@pytest.mark.slow
def test_a_round_robin_ranks_the_best_player_first():
    players = {"worst": playing(*exact_q(1).argmin(1).tolist()), "best": BEST}
    rated = jaxrl.round_robin(players, env=Twice(), games=200, random_opening=0)
    assert rated.elo["best"] > rated.elo["random"] == 0 > rated.elo["worst"]
    assert str(rated).splitlines()[1].startswith("best")


@pytest.mark.slow
def test_the_command_plays_one_run_against_another(tmp_path, capsys):
    flags = ["--env", "tests.games:Twice", "--steps", "100", "--no-adapt", "--no-progress"]
    flags += ["--config.hidden", "8"]
    cli.main(["train", "dqn", *flags, "--opponent", "random", "--out", str(tmp_path)])
    capsys.readouterr()
    cli.main(["evaluate", str(tmp_path), *flags[:2], "--opponent", str(tmp_path), "--json"])
    (shares,) = json.loads(capsys.readouterr().out)["members"]
    assert shares["wins"] == shares["losses"] == 0.5, "a greedy policy meets itself on both sides"
