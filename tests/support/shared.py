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


def hub_model(name):
    """Its name, once its weights are in the cache. By file, as some mirrors list no folders."""
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        pytest.skip(f"needs {name}, and the Hub cannot be reached")
    return name
