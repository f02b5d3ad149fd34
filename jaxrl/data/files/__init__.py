"""Offline data on disk: a module for each layout. The manual describes them."""
