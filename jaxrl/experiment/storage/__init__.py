"""A run on disk: its folder, its checkpoints, and descriptions of its settings."""
