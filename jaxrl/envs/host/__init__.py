"""Gymnasium's envs, which step on the host."""
