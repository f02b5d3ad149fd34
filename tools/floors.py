"""`python -m tools.floors` prints pip constraints that hold each dependency at its lower bound."""

import pathlib
import re
import tomllib

if __name__ == "__main__":
    project = tomllib.loads(pathlib.Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for found in filter(None, (re.match(r"([\w-]+).*?>=([\d.]+)", line) for line in group)):
            print(f"{found[1]}=={found[2]}")
