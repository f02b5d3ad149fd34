"""The package's architecture, checked on its source."""

import ast
import pathlib
import subprocess
import sys

import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN

ROOT = pathlib.Path(jaxrl.__file__).parent
# Each layer imports only from those before it.
LAYERS = [
    *("_version", "extras", "figures", "settings", "draws", "trees", "sharding"),
    *("spaces", "types"),
    *("networks", "envs", "data", "algorithms", "loops", "ope"),
    *("alerts", "loggers", "experiment", "testing"),
    *("__init__", "cli", "__main__"),
]
HOST_MODULES = {"os", "pathlib", "shutil", "sys", "time", "tqdm", "warnings", "logging"}
HOST_FILES = ("figures.py", "data/files/", "ope/evaluation.py", "ope/report.py")
FILES = {str(path.relative_to(ROOT)): path for path in sorted(ROOT.rglob("*.py"))}


def layer_of(name):
    return LAYERS.index(pathlib.Path(name).parts[0].removesuffix(".py"))


def imports(name):
    for node in ast.walk(ast.parse(FILES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("name", FILES)
def test_a_file_imports_only_what_its_layer_may(name):
    layer = layer_of(name)
    for package, *rest in imports(name):
        assert package != "torch"
        if layer < LAYERS.index("alerts") and not name.startswith(HOST_FILES):
            assert package not in HOST_MODULES
        if package == "jaxrl":
            assert layer_of(rest[0] if rest and rest[0] in LAYERS else "__init__") <= layer
            if layer > LAYERS.index("algorithms"):
                assert not set(rest) & set(BUILT_IN), "loops and train never name an algorithm"


def test_importing_touches_no_device_and_no_optional_package():
    program = (
        "import sys, jax\nfrom jaxrl import *\n"
        "heavy = {'torch', 'gymnax', 'pygame', 'PIL', 'matplotlib'}\n"
        "heavy |= {'gymnasium', 'h5py', 'minari', 'pyarrow', 'wandb'}\n"
        "print(sorted(heavy & sys.modules.keys()))\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"  # Raises once a backend has started.
        "print(len(jax.devices('cpu')))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["[]", "3"], result.stderr
