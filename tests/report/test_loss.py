import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import locos


def test_a_text_is_compared_and_plotted_by_its_loss(tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    found = locos.evaluate(
        model, tokenizer, ["0-0", "1-1"], "text", 2, "output-zero", trials=6, draws=1
    )
    loss = {row["heads"]: row["value"] for row in found.to_table()}
    change = found.difference("heads", "none", 2)
    assert change["value"] == pytest.approx(loss["heads"] - loss["none"], abs=1e-9) != 0
    assert change["n"] == 6
    assert list(found.plot().axes[0].lines[0].get_ydata()) == [loss["none"], loss["heads"]]
    for metric in ("accuracy", "rouge_l", "cut"):
        with pytest.raises(locos.InputError, match="Measured: loss"):
            found.difference("heads", "none", 2, metric)
        with pytest.raises(locos.InputError, match="Measured: loss"):
            found.plot(metric)
