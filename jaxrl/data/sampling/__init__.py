"""Batches from Episodes."""
