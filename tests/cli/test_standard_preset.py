"""The standard preset finds heads on short probes, and tests them on long ones."""

from dataclasses import replace

import pytest

from locos._experiments.sources import read_source
from locos._presets import PRESETS
from locos._trials.encoding import Encoder

from support.commands import computed, manifest, succeeds
from support.tiny import CHATML, tiny_tokenizer

STANDARD = PRESETS["standard"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ((160,), (500, 1000), 8)),
        ({"ablation_lengths": "32000"}, ((160,), (32000,), 8)),
        ({"ablation_lengths": "300"}, ((160,), (300,), 4)),
        ({"lengths": "2000"}, ((2000,), (), None)),
        ({"needles": 10}, ((500, 1000), (), None)),
        ({"probes": "niah"}, ((500, 1000), (), None)),
        ({"probes": "builtin,niah"}, ((500, 1000), (), None)),
    ],
)
def test_only_built_in_probes_of_no_given_size_are_shortened(given, expected):
    settings = STANDARD.detection(given)
    assert (settings.lengths, settings.ablation_lengths, settings.ablation_needles) == expected


def test_a_long_template_gets_room_on_both_sides():
    encoder = Encoder(tiny_tokenizer("Be good. " * 150 + CHATML))
    room = encoder.measure(encoder.frame)
    settings = read_source(STANDARD.detection({})).fitted(encoder).settings
    assert (*settings.lengths, *settings.ablation_lengths) == (160 + room, 500 + room, 1000 + room)


def test_a_run_that_was_begun_at_full_length_goes_on(tiny_folder, tmp_path, monkeypatch):
    words = "detect", tiny_folder, "-o", tmp_path, "--preset", "standard", "--forced", "--trials", 2
    with monkeypatch.context() as earlier:
        earlier.setitem(PRESETS, "standard", replace(STANDARD, short_length=None))
        assert computed(succeeds(*words), "Detecting") == 2
    assert computed(succeeds(*words), "Detecting") == 0
    assert manifest(tmp_path)["settings"]["lengths"] == [500, 1000]
