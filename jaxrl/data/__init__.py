"""Stored experience."""

from jaxrl.data.replay import ReplayBuffer

__all__ = ["ReplayBuffer"]
