"""A run that a release stored opens in every later one. The stored runs are never edited."""

import shutil
from pathlib import Path

import pytest

import locos
from locos._experiments.material import Material
from locos._files import read_csv
from locos._model.identity import describe
from locos._model.loading import Source
from locos._run.folder import Run
from locos._run.records import FORMAT_VERSION
from locos._settings import DetectSettings

from support.commands import manifest, succeeds


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(
        Path(__file__).parent / f"format-{request.param}/builtin", tmp_path / "run"
    )


def test_every_part_is_read(stored):
    (found,) = succeeds("report", stored, "--json").json()["runs"]
    run, rows = Run.open(stored), read_csv(stored / "scores/locos.csv")
    assert locos.load_scores(stored).values.tolist() == [float(row["score"]) for row in rows]
    assert len(found["ablation"]) == len(read_csv(stored / "ablation.csv")) > 0
    assert len(run.compression()) == len(read_csv(stored / "compression.csv")) > 0
    assert run.trial_scores("locos").shape == (len(run.trials()), len(rows))
    assert run.ablated_heads()
    assert run.ablation_outputs()


def test_its_heads_can_be_exported(stored, tmp_path):
    succeeds("export", stored, "--format", "qrhead", "--k", 3, "-o", tmp_path / "heads.yaml")
    assert locos.load_heads(tmp_path / "heads.yaml") == locos.load_scores(stored).top(3)


def test_its_probes_can_still_be_built(stored):
    """Editing the built-in facts or filler would stop every stored run from being ablated."""
    manifest = Run.open(stored).manifest
    assert Material.read(DetectSettings.of(**manifest.settings)).hash == manifest.data_hash


def test_its_model_config_is_still_recognised(stored, tiny_folder):
    """A change to what is hashed would make every stored run refuse its own model."""
    source = Source(str(tiny_folder), device="cpu")
    assert (
        describe(source.model(), source)["config_hash"] == manifest(stored)["model"]["config_hash"]
    )
