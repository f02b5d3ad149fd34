"""The host's side of training: progress, evaluation, logs, checkpoints, devices and plots."""
