"""The race of `jaxrl.tune` against Optuna with Stable-Baselines3."""
