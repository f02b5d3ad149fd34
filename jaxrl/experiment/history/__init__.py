"""A run's history, and the statistics, plots and summaries of it."""
