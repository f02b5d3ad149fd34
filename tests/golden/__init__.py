"""Reads the golden recordings."""

import json
import os
import pathlib

import numpy as np
import pytest

LOSS_RTOL, PARAMETER_ATOL = 1e-4, 2e-4


def find(name):
    path = pathlib.Path(os.environ.get("JAXRL_GOLDEN_DIR") or os.path.dirname(__file__)) / name
    if not path.exists():
        pytest.skip(f"there is no {path}")
    return path


class Recording:
    def __init__(self, name):
        with np.load(find(name)) as file:
            self.arrays = dict(file)
        self.config = json.loads(str(self.arrays["config"]))

    def group(self, prefix):
        prefix += "/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def batches(self):
        fields = self.group("batch")
        return [{k: v[i] for k, v in fields.items()} for i in range(self.config["steps"])]

    def check_losses(self, losses):
        np.testing.assert_allclose(losses, self.arrays["loss"], rtol=LOSS_RTOL)

    def check_parameters(self, prefix, state_dict):
        expected = self.group(prefix)
        assert state_dict.keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(
                state_dict[name], value, rtol=0, atol=PARAMETER_ATOL, err_msg=f"{prefix}/{name}"
            )
