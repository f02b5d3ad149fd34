"""The race from a process's start to a score."""
