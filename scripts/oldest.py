"""Print pip constraints that hold each dependency to the lowest version that pyproject allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if bound := re.match(r"([\w.-]+)>=([\w.]+)", requirement):
        print(*bound.groups(), sep="==")
