"""Install the oldest release that pyproject.toml allows of each dependency into a folder.

Usage: oldest.py FOLDER. torch stays as it is, since an older one brings gigabytes of CUDA.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def main(folder: str) -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    floors = {
        each.name: f"{each.name}=={bound.version}"
        for each in map(Requirement, project["dependencies"])
        for bound in each.specifier
        if bound.operator == ">=" and each.name != "torch"
    }
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    # Resolving accelerate's own dependencies would fetch torch.
    subprocess.run([*install, "--no-deps", floors.pop("accelerate")], check=True)
    subprocess.run([*install, *floors.values()], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
