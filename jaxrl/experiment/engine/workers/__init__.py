"""Processes that step some of a run's gymnasium envs, while the caller steps the others."""
