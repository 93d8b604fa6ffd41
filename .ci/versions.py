"""Prints what pyproject.toml promises to work with: `python`, the oldest Python, or `packages`, constraints.

Each minimum becomes an exact version. One that another dependency rules out then fails to install, where a
resolver that only prefers low versions would pass over it in silence.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
if sys.argv[1] == "python":
    print(project["requires-python"].removeprefix(">="))
else:
    extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
    for requirement in [*project["dependencies"], *(entry for entry in extras if ">=" in entry)]:
        name, minimum = requirement.split(">=")
        print(f"{name.partition('[')[0]}=={minimum}")
