"""The package's architecture, checked on its source."""

import ast
import graphlib
import pathlib
import subprocess
import sys

import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN

ROOT = pathlib.Path(jaxrl.__file__).parent
FILES = {path.relative_to(ROOT).as_posix(): path for path in sorted(ROOT.rglob("*.py"))}
# A file imports only from its own layer and those before it. The longest match is a file's layer.
LAYERS = [
    *("_version", "_helpers/", "settings", "spaces", "types", "networks/", "envs/"),
    *("data/buffers/", "data/", "algorithms/parts/", "algorithms/", "loops/", "ope/", "loggers"),
    *("experiment/history/", "experiment/storage/", "experiment/run", "experiment/engine/"),
    *("experiment/", "testing", "__init__", "cli/", "__main__"),
]
HOST_MODULES = {"os", "pathlib", "shutil", "sys", "time", "tqdm", "warnings", "logging"}
HOST_FILES = (
    "_helpers/alerts",
    "_helpers/figures",
    "data/files/",
    "ope/evaluation",
    "ope/findings",
)


def layer_of(name):
    return LAYERS.index(max(filter(name.startswith, LAYERS), key=len))


def imports(name):
    """All that a file imports: also in functions, and for type checkers alone."""
    for node in ast.walk(ast.parse(FILES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def file_of(parts):
    """The file that defines what has this dotted name below the package."""
    files = ["/".join(parts) + ".py", "/".join([*parts, "__init__.py"])]
    return next(filter(FILES.__contains__, files), None) or file_of(parts[:-1])


IMPORTED = {
    name: {file_of(rest) for package, *rest in imports(name) if package == "jaxrl"}
    for name in FILES
}


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(IMPORTED).prepare()  # Its error lists the circle.


@pytest.mark.parametrize("name", FILES)
def test_a_file_imports_only_what_its_layer_may(name):
    layer, packages = layer_of(name), {package for package, *_ in imports(name)}
    assert "torch" not in packages
    if layer < LAYERS.index("loggers") and not name.startswith(HOST_FILES):
        assert not packages & HOST_MODULES
    assert [file for file in IMPORTED[name] if layer_of(file) > layer] == []
    if layer > LAYERS.index("algorithms/"):
        named = IMPORTED[name] & {f"algorithms/{algorithm}.py" for algorithm in BUILT_IN}
        assert not named, "loops and train never name an algorithm"


def test_the_folder_of_algorithms_lists_algorithms():
    files = {path.stem for path in ROOT.glob("algorithms/*.py")}
    assert files == {*BUILT_IN, "__init__"}


@pytest.mark.slow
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
