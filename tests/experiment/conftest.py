import shlex
from unittest import mock

import pytest

import jaxrl
from jaxrl import cli
from jaxrl.experiment.engine import planning


class Stop(Exception):
    pass


@pytest.fixture
def chosen():
    """What a call of `train`, or a command, would run with. Nothing is compiled."""

    def stop(call, setup, devices):
        raise Stop(setup)

    def call(algorithm, options):
        if isinstance(algorithm, str):
            cli.main(["train", *shlex.split(algorithm), "--eval-episodes", "0"])
        jaxrl.train(algorithm, eval_episodes=0, **options)

    def choose(algorithm, **options):
        with mock.patch.object(planning, "plan", stop), pytest.raises(Stop) as stopped:
            call(algorithm, options)
        return stopped.value.args[0]

    return choose
