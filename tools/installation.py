"""Installs jaxrl with no extras in new environments outside the checkout, and uses it there.

It needs only the standard library, so any Python can run it.
"""

import argparse
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile

ROOT = pathlib.Path(__file__).parents[1]


def build_wheel(folder: pathlib.Path) -> pathlib.Path:
    """From a copy, since setuptools would also pack what an earlier build left in the checkout."""
    source = folder / "source"
    shutil.copytree(ROOT / "jaxrl", source / "jaxrl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    _run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("jaxrl/**/*.py")}
    assert packed == modules | {"jaxrl/py.typed"}, packed ^ modules
    return wheel


def check(python: str, package: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _run(python, "-m", "venv", "venv", cwd=folder)
        scripts = pathlib.Path(folder, "venv", "bin")
        _run(scripts / "pip", "install", "--quiet", package, cwd=folder)
        began = time.perf_counter()
        _run(scripts / "jaxrl", "--help", cwd=folder)
        seconds = time.perf_counter() - began
        trained = _run(scripts / "jaxrl", "train", "dqn", "--env", "CartPole-v1", cwd=folder)
        assert "after 50,000 steps" in trained, trained
        found = _run(scripts / "python", "-I", ROOT / "tools" / "without_extras.py", cwd=folder)
    print(f"{found}; --help took {seconds:.2f} s. {trained}", flush=True)


def _run(*command: object, cwd: str | pathlib.Path) -> str:
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="the interpreters to install for")
    parser.add_argument("--git", action="store_true", help="the last commit, and not a wheel")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        wanted = f"git+{ROOT.as_uri()}" if flags.git else str(build_wheel(pathlib.Path(place)))
        for interpreter in flags.pythons:
            check(shutil.which(interpreter) or interpreter, wanted)
