"""The kernels that an H100 would launch in a step with an update. They are counted, and not run."""

import os
import sys
from typing import Any
from unittest import mock

from bench.harness import report

RAW = {"normalize_observations": False, "normalize_rewards": False}
# Each algorithm's env, and how many of it.
RUNS = {"dqn": ("CartPole-v1", 1), "sac": ("Pendulum-v1", 128)}


def kernels(name: str, settings: dict[str, Any]) -> int:
    from jaxrl._helpers import platforms
    from jaxrl.algorithms import BUILT_IN
    from tools import gpu, programs

    algorithm, (env, count) = BUILT_IN[name], RUNS[name]
    config = algorithm.Config(**settings)
    with mock.patch.object(platforms, "has_accelerator", return_value=True):
        program = gpu.Program(
            programs.online(algorithm, env, config, gpu.devices(), num_envs=count)
        )
    return max(map(program.kernels, program.steady_loops()))


def main() -> None:
    plugin = os.path.join(sys.prefix, "cuda")  # `make bench` installs it there.
    sys.path.insert(0, plugin)
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={plugin}/nvidia/cu13"
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    rows = [
        [f"{name.upper()}, {count} of {env}", kernels(name, {}), kernels(name, RAW)]
        for name, (env, count) in RUNS.items()
    ]
    report.table(["kernels in a step", "by default", "without normalising"], rows)


if __name__ == "__main__":
    main()
