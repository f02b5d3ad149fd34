"""Speed and learning measurements. docs/benchmarks.md has their commands and results."""
