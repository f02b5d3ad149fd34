"""Scores and learning curves, and other runs that take long."""
