"""The script that measures citations runs, and its rivals and statistics are right."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from support.shared import shared


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")
    return importlib.import_module("citations")


def test_the_area_counts_the_pairs_in_order_and_ties_as_half(script):
    assert script.auroc([3, 1, 1, 0], np.array([True, True, False, False])) == 3.5 / 4


def test_bm25_prefers_the_rare_word_and_the_short_text(script):
    scores = script.bm25(["rain falls", "rain sails", "rain sails far away today"], "sailing rain")
    assert np.argsort(scores).tolist() == [0, 2, 1]


def test_a_table_is_printed_again_without_the_model(script, tiny_folder, tmp_path, capsys):
    shared("data/xquad/xquad.en.json")
    words = ["wrong-xquad", "--data", shared("data"), "--work", tmp_path, "--model", tiny_folder]
    script.main([*map(str, words), "--questions", "1"])
    table = capsys.readouterr().out
    assert "4 replies, 2 unfounded" in table
    script.main([*map(str, words), "--seconds", "0"])
    assert capsys.readouterr().out == table
