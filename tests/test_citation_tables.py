"""The script that measures citations runs, and its rivals and statistics are right."""

import numpy as np
import torch

from experiments.citations.__main__ import main
from experiments.citations.deletion import reply_logits
from experiments.citations.sources import bm25
from experiments.citations.support import auroc

from support.shared import shared
from support.tiny import shared_model


def test_the_area_counts_the_pairs_in_order_and_ties_as_half():
    assert auroc([3, 1, 1, 0], np.array([True, True, False, False])) == 3.5 / 4


def test_bm25_prefers_the_rare_word_and_the_short_text():
    scores = bm25(["rain falls", "rain sails", "rain sails far away today"], "sailing rain")
    assert np.argsort(scores).tolist() == [0, 2, 1]


def test_texts_that_begin_alike_get_the_logits_of_a_plain_pass():
    model = shared_model()
    texts = [[5, 6, 7, 8, 20, 21], [5, 9, 20, 21], [5, 6, 7, 8, 20, 21], [5, 6, 8, 20, 21]]
    with torch.no_grad():
        plain = torch.stack([model(torch.tensor([text])).logits[0, -3:-1] for text in texts])
    torch.testing.assert_close(reply_logits(model, texts, 2), plain, atol=1e-4, rtol=1e-4)


def test_a_table_is_printed_again_without_the_model(tiny_folder, tmp_path, capsys):
    shared("data/xquad/xquad.en.json")
    words = ["wrong-xquad", "--data", shared("data"), "--work", tmp_path, "--model", tiny_folder]
    main([*map(str, words), "--questions", "1"])
    table = capsys.readouterr().out
    assert "4 replies, 2 unfounded" in table
    main([*map(str, words), "--seconds", "0"])
    assert capsys.readouterr().out == table
