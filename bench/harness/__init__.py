"""What the benchmarks share: races, worker processes, and the report."""
