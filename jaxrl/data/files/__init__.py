"""Offline data on disk: a module for each layout. docs/files.md describes them."""
