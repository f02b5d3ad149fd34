"""Installs jaxrl with no extras in new environments outside the checkout, and uses it there.

It needs only the standard library, so any Python can run it.
"""

import argparse
import concurrent.futures
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import zipfile

ROOT = pathlib.Path(__file__).parents[1]
UV = os.environ.get("UV") or shutil.which("uv")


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
    modules = {
        path.relative_to(ROOT).as_posix()
        for path in ROOT.glob("jaxrl/**/*")
        if path.suffix in (".py", ".json", ".typed")
    }
    assert packed == modules, packed ^ modules
    return wheel


def check(python: str, package: str, train_in_full: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scripts = pathlib.Path(folder, "venv", "bin")
        if UV:
            _run(UV, "venv", "--python", python, "venv", cwd=folder)
            _run(UV, "pip", "install", "--python", scripts / "python", package, cwd=folder)
        else:
            _run(python, "-m", "venv", "venv", cwd=folder)
            _run(scripts / "pip", "install", "--quiet", package, cwd=folder)
        _run(scripts / "jaxrl", "--help", cwd=folder)
        budget = [] if train_in_full else ["--steps", 1100]
        trained = _run(scripts / "jaxrl", "train", "dqn", "--env=CartPole-v1", *budget, cwd=folder)
        assert f"after {'100,000' if train_in_full else '1,100'} steps" in trained, trained
        found = _run(scripts / "python", "-I", ROOT / "tools" / "without_extras.py", cwd=folder)
    print(f"{found}. {trained}", flush=True)


def _run(*command: object, cwd: str | pathlib.Path) -> str:
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="the interpreters to install for")
    parser.add_argument("--git", action="store_true", help="the last commit, and not a wheel")
    parser.add_argument("--train-all", action="store_true", help="in full, not only on the first")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        wanted = f"git+{ROOT.as_uri()}" if flags.git else str(build_wheel(pathlib.Path(place)))
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            checks = [
                pool.submit(check, shutil.which(name) or name, wanted, flags.train_all or i == 0)
                for i, name in enumerate(flags.pythons)
            ]
        for done in checks:
            done.result()
