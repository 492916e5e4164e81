"""The script that measures citations runs, and its rivals and statistics are right."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import locos
from experiments.citations import deletion
from experiments.citations.__main__ import main
from experiments.citations.deletion import reply_logits
from experiments.citations.sources import bm25
from experiments.citations.support import auroc, only_needed_sources
from locos._cite.checker import load_checker
from locos._cite.records import Query
from locos._options import CiteSettings

from support.shared import shared
from support.tiny import shared_model, tiny_tokenizer


def test_the_area_counts_the_pairs_in_order_and_ties_as_half():
    assert auroc([3, 1, 1, 0], np.array([True, True, False, False])) == 3.5 / 4


def test_sparing_the_source_search_changes_no_verdict_or_citation():
    passages = ["Yuki keeps the key.", "The physician purchased an automobile."]
    asked = passages, "What happened?", "Yuki keeps the key. A doctor bought a car."
    plain = locos.cite(shared_model(), tiny_tokenizer(), *asked)
    checker = load_checker(CiteSettings().checker, torch.device("cpu"))
    with only_needed_sources(checker, [Query.of(*asked)]):
        spared = locos.cite(shared_model(), tiny_tokenizer(), *asked)
    assert (
        spared["marked"] == plain["marked"] == "Yuki keeps the key [1]. A doctor bought a car [2]."
    )
    for ours, wanted in zip(spared["statements"], plain["statements"], strict=True):
        assert ours["support"] == pytest.approx(wanted["support"], abs=1e-4)
    assert [each["sources"][0]["score"] > 0 for each in spared["statements"]] == [False, True]


def test_bm25_prefers_the_rare_word_and_the_short_text():
    scores = bm25(["rain falls", "rain sails", "rain sails far away today"], "sailing rain")
    assert np.argsort(scores).tolist() == [0, 2, 1]


def test_texts_that_begin_alike_get_the_logits_of_a_plain_pass():
    model = shared_model()
    texts = [[5, 6, 7, 8, 20, 21], [5, 9, 20, 21], [5, 6, 7, 8, 20, 21], [5, 6, 8, 20, 21]]
    with torch.no_grad():
        plain = torch.stack([model(torch.tensor([text])).logits[0, -3:-1] for text in texts])
    torch.testing.assert_close(reply_logits(model, texts, 2), plain, atol=1e-4, rtol=1e-4)


def context_cite(_bench, row):
    """Stands in for the package, which the project does not install."""
    return [0.0] * len(row.sentences), 0.0


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("table", "data", "printed"),
    [
        ("deletion", "hotpotqa", "cite over ContextCite"),
        ("probes", None, "| the gradient alone |"),
        ("quotes", "quotesum", "| dense |"),
        ("ragtruth", "ragtruth", "flagged statements"),
        ("summedits", "summedits", "| count of new words |"),
        ("cost", "quotesum", "| 8 | "),
    ],
)
def test_every_other_table(table, data, printed, tiny_folder, tmp_path, capsys, monkeypatch):
    folder = shared(f"data/{data}").parent if data else tmp_path
    if not find_spec("context_cite"):
        monkeypatch.setattr(deletion, "context_cite", context_cite)
    words = [table, "--data", folder, "--work", tmp_path, "--model", tiny_folder]
    # An AUROC needs replies of both kinds, and few of RAGTruth's are unfounded.
    words += "--questions", {"ragtruth": 4, "summedits": 2}.get(table, 1), "--clean", 0.1
    words += "--retriever", tiny_folder
    words += "--checker", "none", "--paragraphs", 1, "--length", 100, "--half", "first"
    main([*map(str, words)])
    assert printed in capsys.readouterr().out
