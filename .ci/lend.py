"""Link what a wheel requires, and nothing else, from this environment into another.

Usage: lend.py WHEEL SITE_PACKAGES. It spares installing torch and compiling it a second time.
"""

import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def requirements(package: metadata.Distribution, extras: Iterable[str] = ()) -> set[Requirement]:
    return {
        each
        for each in map(Requirement, package.requires or [])
        if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras))
    }


def main(wheel: str, site_packages: str) -> None:
    (own,) = metadata.distributions(path=[wheel])
    wanted, seen, lent = requirements(own), set(), {}
    while wanted:
        seen.add(requirement := wanted.pop())
        package = metadata.distribution(requirement.name)
        lent[package.name] = package
        wanted |= requirements(package, requirement.extras) - seen
    parts = {
        Path(package.locate_file(top))
        for package in lent.values()
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}
    }
    for part in parts:
        Path(site_packages, part.name).symlink_to(part)


if __name__ == "__main__":
    main(*sys.argv[1:])
