"""How the held-out built-in probes may differ from those of detection."""

from collections import Counter

import pytest

from locos._errors import InputError
from locos._options import DetectSettings
from locos._run.sources import read_source
from locos._text.encoding import Encoder

from support.tiny import tiny_tokenizer


def questions_on_a_context(side, **options):
    settings = DetectSettings.of(kinds="what", lengths=400, ablation_lengths=900, **options)
    probes = read_source(settings).probes(side, Encoder(tiny_tokenizer()), 20)
    return max(Counter(probe.text for probe in probes).values())


def test_held_out_contexts_can_hold_more_needles():
    assert questions_on_a_context("evaluation") == 4
    assert questions_on_a_context("evaluation", ablation_needles=10) == 10
    assert questions_on_a_context("detection", ablation_needles=10) == 4


def test_only_built_in_probes_take_a_number_of_needles():
    with pytest.raises(InputError, match="--ablation-needles apply to the built-in probes"):
        read_source(DetectSettings.of(probes="niah", ablation_needles=10))
