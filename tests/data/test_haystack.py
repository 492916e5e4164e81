"""Placing needles in filler."""

import pytest

from locos._data.builtin import place


@pytest.mark.parametrize("depth", [0, 0.25, 0.6, 1])
def test_a_needle_lies_at_the_depth_asked_for(depth):
    text, ((start, end),) = place(["It rained."] * 100, ["Yuki has it."], [depth])
    assert text[start:end] == "Yuki has it."
    assert text[:start].count("It rained.") == 100 * depth
