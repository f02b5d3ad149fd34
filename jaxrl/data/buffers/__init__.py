"""Replay buffers: pure functions over preallocated device arrays."""
