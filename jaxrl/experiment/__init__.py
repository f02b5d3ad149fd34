"""The host's side of training: progress, evaluation, logs, checkpoints, devices and plots."""

from jaxrl.experiment.comparison import Comparison, compare
from jaxrl.experiment.exporting import export
from jaxrl.experiment.loading import load
from jaxrl.experiment.recording import record
from jaxrl.experiment.run import Run
from jaxrl.experiment.training import train

__all__ = ["Comparison", "Run", "compare", "export", "load", "record", "train"]
