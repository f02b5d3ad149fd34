"""The loops that step an env from the host."""
