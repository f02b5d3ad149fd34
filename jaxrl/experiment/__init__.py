"""The host's side of training: progress, evaluation, logs, checkpoints and plots."""

from jaxrl.experiment.loading import load
from jaxrl.experiment.recording import record
from jaxrl.experiment.run import Run
from jaxrl.experiment.training import train

__all__ = ["Run", "load", "record", "train"]
