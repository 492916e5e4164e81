"""Ablation curves in a run: which heads, on which trials, and how each reply ended."""

from pathlib import Path
from typing import get_args

import pytest
import torch

from locos._data.builtin import prose_probes
from locos._export.job import FORMATS
from locos._names import Mode

from support.commands import (
    ablation,
    computed,
    lines,
    manifest,
    on_rows,
    results,
    succeeds,
    table,
    write_lines,
)
from support.scripted import replying
from support.tiny import tiny_model, tiny_tokenizer
from support.tiny_trials import rows
from support.tokenizers import VOCAB, small_tokenizer


def test_each_mode_is_named_in_the_results_and_has_its_own_effect(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", rows())
    succeeds(*on_rows(tiny_folder, run, probes, "--max-new-tokens", 1))
    for mode in get_args(Mode):
        succeeds(*ablation(run, "--heads", "locos", "--mode", mode))
    effects = {
        row["mode"]: row["value"]
        for row in table(run / "ablation.csv")
        if (row["task"], row["heads"], row["metric"]) == ("probes", "locos", "gold_logprob")
    }
    assert set(effects) == {"query-mean", "query-zero", "output-mean", "output-zero"}
    assert len(set(effects.values())) == 4


def test_ablation_takes_a_head_file_of_any_known_format(tiny_run, tmp_path):
    files = [tmp_path / name for name in FORMATS]
    for file in files:
        succeeds("export", tiny_run, "--format", file.name, "-o", file)
    heads = ",".join(["locos", *map(str, files)])
    succeeds(*ablation(tiny_run, "--heads", heads, "--k", "0,1,12", "--trials", 1))
    gold = {
        (Path(row["heads"]).name, int(row["k"])): float(row["value"])
        for row in table(tiny_run / "ablation.csv")
        if (row["task"], row["metric"]) == ("probes", "gold_logprob")
    }
    for name in FORMATS:
        assert gold[name, 0] == gold["none", 0]
        assert gold[name, 12] == gold["locos", 12] != pytest.approx(gold["none", 0], abs=1e-3)
    # The other formats rank KV heads, or each layer's heads apart.
    for name in set(FORMATS) - {"duoattention", "kvpress", "compresskv"}:
        assert gold[name, 1] == gold["locos", 1] != gold["none", 0]


def keys(count, ending=""):
    return [
        {
            "context": f"Day {day}. Noor keeps the key.",
            "question": f"Who keeps it{ending * (day % 2)}?",
            "answer": "Noor",
            "evidence": "Noor keeps the key.",
        }
        for day in range(count)
    ]


def values(run, metric, task="probes"):
    own = (r for r in table(run / "ablation.csv") if (r["task"], r["metric"]) == (task, metric))
    return {(Path(r["heads"]).name, int(r["k"])): (float(r["value"]), int(r["n"])) for r in own}


def test_cut_replies_are_counted_and_the_limit_can_be_raised(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", keys(8, " now"))
    quick = "--heads", "locos", "--mode", "output-zero"
    with replying(tiny_tokenizer(), lambda asked: " the" * 60 * ("now" in asked) + " Noor"):
        detected = succeeds("detect", tiny_folder, "-o", run, "--probes", probes, "--holdout", 0)
        first = succeeds("ablate", run, *quick, "--k", 1)
        assert "4 of 8 replies were cut" in detected.stdout
        assert [trial["ending"] for trial in lines(run / "trials.jsonl")] == ["end", "limit"] * 4
        assert "8 of 16 on probes" in first.stdout
        assert "--max-new-tokens" in first.stdout
        assert values(run, "cut") == {("none", 0): (4, 8), ("locos", 1): (4, 8)}
        assert values(run, "accuracy")["none", 0] == (0.5, 8)
        # The earlier cut replies are written again, and the limit stays for the next k.
        raised = succeeds("ablate", run, *quick, "--k", 2, "--max-new-tokens", 70)
        assert computed(raised, "Ablating") == 4 + 4 + 8
        succeeds("ablate", run, *quick, "--k", 3)
    assert list(values(run, "accuracy").values()) == [(1, 8)] * 4
    assert list(values(run, "cut").values()) == [(0, 8)] * 4
    assert "cut" not in str(manifest(run)["ablation_warnings"])


@pytest.mark.parametrize(("words", "cut"), [(60, 2), (3, 0)])
def test_the_control_says_if_its_replies_were_cut(tiny_folder, tmp_path, words, cut):
    def reply(asked):
        return " Noor" if "Noor" in asked else " the" * words * ("now" in asked) + " key"

    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", keys(4, " now"))
    with replying(tiny_tokenizer(), reply):
        detected = succeeds("detect", tiny_folder, "-o", run, "--probes", probes, "--holdout", 0)
    succeeds("report", run)
    detection = manifest(run)["detection"]
    assert (detection["cut"], detection["no_needle_cut"]) == (0, cut)
    for shown in (detected.stdout, (run / "report.html").read_text(encoding="utf-8")):
        assert (f", with {cut} of 4 replies cut" in " ".join(shown.split())) == bool(cut)


def test_a_lower_limit_cuts_replies_that_had_finished(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", keys(4))
    quick = "--heads", "locos", "--mode", "output-zero", "--k", 1
    with replying(tiny_tokenizer(), lambda _asked: " the" * 5 + " Noor"):
        succeeds("detect", tiny_folder, "-o", run, "--probes", probes, "--holdout", 0)
        succeeds("ablate", run, *quick)
        assert values(run, "accuracy")["none", 0] == (1, 4)
        succeeds("ablate", run, *quick, "--max-new-tokens", 3)
    assert values(run, "accuracy")["none", 0] == (0, 4)


def test_an_answer_after_a_line_break_counts_in_a_users_file(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", keys(2))
    with replying(tiny_tokenizer(), lambda _: "The holders are:\n\n1. Noor"):
        succeeds("detect", tiny_folder, "-o", run, "--probes", probes, "--holdout", 0)
        succeeds(*ablation(run, "--tasks", f"probes,{probes}"))
    assert [trial["passed"] for trial in lines(run / "trials.jsonl")] == [True, True]
    for task in ("probes", str(probes)):
        assert values(run, "accuracy", task)["none", 0] == (1, 2)


def test_every_row_of_a_task_rests_on_the_same_trials(tiny_run, tmp_path):
    heads = tmp_path / "heads.txt"
    heads.write_text("0-1, 2-3")
    succeeds(*ablation(tiny_run))
    added = succeeds("ablate", tiny_run, "--heads", heads, "--k", 2, "--mode", "query-zero")
    assert computed(added, "Ablating") == 4
    assert "heads.txt" in added.stdout
    four = results(tiny_run)["ablation.csv"]
    for trials, new in ((6, 2 * 4), (3, 0), (4, 0)):
        changed = succeeds(*ablation(tiny_run, "--heads", "locos", "--trials", trials))
        assert computed(changed, "Ablating") == new
        assert "all measured again" in changed.stderr
        assert [n for _, n in values(tiny_run, "accuracy").values()] == [trials] * 4
    assert results(tiny_run)["ablation.csv"] == four


def test_questions_on_one_text_get_no_interval_and_are_told_why(tiny_folder, tmp_path):
    asked = [keys(1)[0] | {"question": f"Who, on day {day}?"} for day in range(3)]
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", asked)
    detected = succeeds(*on_rows(tiny_folder, run, probes, "--max-new-tokens", 1))
    assert "no interval: the trials are all of one group" in detected.stdout
    assert "no interval on probes" in succeeds(*ablation(run)).stdout
    rows = table(run / "scores/locos.csv") + table(run / "ablation.csv")
    assert {row["ci_low"] for row in rows if row.get("metric") != "cut"} == {""}


def test_a_sample_of_a_file_is_spread_over_its_texts_and_grows(tiny_folder, tmp_path):
    asked = [row | {"question": f"Who, at {hour}?"} for row in keys(4) for hour in range(4)]
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", asked)
    succeeds(*on_rows(tiny_folder, run, probes, "--trials", 4))
    assert len({trial["group"] for trial in lines(run / "trials.jsonl")}) == 4
    assert computed(succeeds(*on_rows(tiny_folder, run, probes, "--trials", 6)), "Detecting") == 2


def test_plain_texts_get_one_bos_and_a_gold_takes_in_the_prompts_last_space(tmp_path):
    model, tokenizer = tiny_model(vocab_size=VOCAB), small_tokenizer("sentencepiece", bos=True)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    row = {"prompt": "It rained on the road. Where: ", "answer": "the road", "evidence": "rained"}
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", [row])
    detected = succeeds(*on_rows(tmp_path / "model", run, probes, "--max-new-tokens", 1))
    assert "start them with <|bos|>" in detected.stderr
    succeeds(*ablation(run, "--tasks", "probes,text", "--trials", 1))
    intact = {o["task"]: o for o in lines(run / "ablation_outputs.jsonl") if o["heads"] == "none"}

    def logprob(before, answer, **options):
        tokens, given = (
            tokenizer(text, **options).input_ids for text in (f"{before} {answer}", before)
        )
        with torch.no_grad():
            chances = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return float(sum(chances[at - 1, tokens[at]] for at in range(len(given), len(tokens))))

    wanted = logprob(row["prompt"].rstrip(), row["answer"], add_special_tokens=False)
    assert intact["probes"]["gold_logprob"] == pytest.approx(wanted, rel=1e-4)
    (text,) = prose_probes(1)
    assert intact["text"]["gold_logprob"] == pytest.approx(
        logprob(text.text, text.answers[0]), rel=1e-4
    )


def test_a_reply_has_the_length_and_depth_that_detection_records(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", rows())
    succeeds(*on_rows(tiny_folder, run, probes, "--max-new-tokens", 1, "--holdout", 0))
    succeeds(*ablation(run, "--heads", "locos"))
    trials = {t["id"]: (t["prompt_tokens"], t["depth"]) for t in lines(run / "trials.jsonl")}
    replies = [o for o in lines(run / "ablation_outputs.jsonl") if o["task"] == "probes"]
    assert {(o["id"], (o["prompt_tokens"], o["depth"])) for o in replies} <= trials.items()
    assert len({o["depth"] for o in replies}) > 1
