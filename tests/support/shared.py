"""Outside data that some tests read. It is not part of the project."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("LOCOS_TEST_DATA", Path(__file__).resolve().parents[3] / "shared"))


def shared(relative):
    path = ROOT / relative
    if not path.exists():
        pytest.skip(f"needs the outside data {relative}; point LOCOS_TEST_DATA at its folder")
    return path
