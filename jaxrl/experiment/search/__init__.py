"""The parts of `jaxrl.tune`."""
