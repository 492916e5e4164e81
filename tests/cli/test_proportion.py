"""What is too large is refused before it has cost much."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

import locos
from locos._text.batching import shared_prefixes

from support import commands
from support.commands import ablation, detection, on_rows, refused, succeeds, write_lines
from support.tiny import shared_model, tiny_tokenizer

ROW = {"question": "Who?", "answer": "Yuki", "evidence": "Yuki left."}


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that a tokenizer is given."""
    usual, sizes = PreTrainedTokenizerFast.__call__, []

    def counted(self, text, *args, **options):
        sizes.append(len(text))
        return usual(self, text, *args, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", counted)
    return sizes


@pytest.mark.parametrize("field", ["context", "question"])
def test_a_huge_row_is_refused_by_its_start(field, tiny_folder, tmp_path, tokenised):
    row = ROW | {"context": "Yuki left."}
    row[field] += " It rained." * 100_000
    file = write_lines(tmp_path / "rows.jsonl", [row])
    assert "longer than the model's" in refused(*on_rows(tiny_folder, tmp_path / "run", file))
    with pytest.raises(locos.InputError, match="longer than the model's"):
        locos.cite(
            shared_model(), tiny_tokenizer(), row["context"], row["question"], "Yuki.", checker=None
        )
    assert max(tokenised) < 200_000


def test_a_few_rows_that_are_too_long_speak_for_all(tiny_folder, tmp_path, tokenised):
    rows = [ROW | {"context": f"Yuki left. {n}" + " It rained." * 1500} for n in range(100)]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    assert "At least 5 of 100" in refused(*on_rows(tiny_folder, tmp_path / "run", file))
    assert sum(size > 20_000 for size in tokenised) <= 10


@pytest.mark.parametrize(
    "flag", ["--trials", "--lengths", "--depths", "--names", "--max-new-tokens"]
)
def test_detection_has_limits(flag, tiny_folder, tmp_path):
    arguments = detection(tiny_folder, tmp_path / "run", "--probes", "niah", flag, 10**8)
    assert f"{flag} is over the limit" in refused(*arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", ["--trials", "--draws", "--seeds"])
def test_ablation_has_limits(flag, tiny_run):
    assert f"{flag} is over the limit" in refused(*ablation(tiny_run, flag, 10**8))


@pytest.mark.parametrize("flag", ["--trials", "--calibration-trials", "--long-reply"])
def test_compression_has_limits(flag, tiny_run):
    assert f"{flag} is over the limit" in refused("compress", tiny_run, flag, 10**8)


def test_python_has_the_same_limits():
    given = shared_model(), tiny_tokenizer()
    with pytest.raises(locos.InputError, match=r"trials.* is over the limit of 200,000"):
        locos.detect(*given, trials=10**8)
    with pytest.raises(locos.InputError, match=r"draws.* is over the limit of 1,000"):
        locos.evaluate(*given, [(0, 0)], draws=10**8)


def test_a_stored_run_opens_whatever_it_asked_for(tiny_run):
    manifest = commands.manifest(tiny_run)
    manifest["settings"]["trials"] = 10**8
    (tiny_run / "run.json").write_text(json.dumps(manifest))
    succeeds("report", tiny_run, "--json")


def test_many_packs_are_cut_where_others_branch_off():
    prompts = [(0,) * 32 + (n // 2,) * 32 + (n, 0) for n in range(2, 20_001)]
    batches = [[at] for at in range(len(prompts))]
    assert shared_prefixes(prompts, batches) == [(32, 64)] * (len(batches) - 1) + [(32,)]
