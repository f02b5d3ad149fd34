"""Learning with no config and no tuned table, beside Stable-Baselines3's defaults."""
