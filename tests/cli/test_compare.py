"""`locos compare` and `locos.compare`, on a model whose one retrieval head is known."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import locos
from locos._heads import Head
from locos._report.charts import charts, trajectory
from locos._report.results import load_reports
from locos._run.folder import Run

from support import commands
from support.commands import ablation, computed, detection, lines, refused, succeeds
from support.planted import (
    PLANTED,
    READ,
    WIDTH,
    planted_model,
    planted_rows,
    planted_tokenizer,
    two_step_model,
)
from support.tiny import save_tiny

ROWS = planted_rows("ask", 80)


@torch.no_grad()
def weakened(*factors):
    """The planted head writes each of the four values this much more faintly."""
    model = planted_model()
    for slot, factor in enumerate(factors):
        model.model.layers[0].self_attn.o_proj.weight[:, PLANTED.head * WIDTH + slot] *= factor
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    planted_tokenizer().save_pretrained(folder)
    return folder


def every_file(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def logprobs(model, trials):
    def one(trial):
        tokens = torch.tensor([[READ[word] for word in trial["prompt"].split()]])
        return model(tokens).logits[0, -1].log_softmax(-1)[READ[trial["answer"]]].item()

    return np.array([one(trial) for trial in trials])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A run with only a detection, of all 80 rows."""
    folder = tmp_path_factory.mktemp("compare")
    rows = commands.write_lines(folder / "rows.jsonl", ROWS)
    model = saved(planted_model(), folder / "model")
    succeeds("detect", model, "-o", folder / "base", "--probes", rows, "--holdout", 0)
    return folder / "base"


def test_damage_is_measured_on_the_same_trials_whatever_the_gate_says(base, tmp_path):
    # Two values are lost, and the other two come out stronger: the gate would see a gain.
    model, after = weakened(0.1, 0.1, 1.2, 1.2), tmp_path / "after"
    folder, untouched = saved(model, tmp_path / "model"), every_file(base)
    result = commands.locos("compare", base, folder, "-o", after, "--json")
    found, trials = result.json(), lines(base / "trials.jsonl")
    assert (result.status, found["verdict"]) == (3, "damaged")
    assert (found["accuracy"]["change"], found["accuracy"]["n"]) == (-0.5, 80)
    expected = logprobs(model, trials) - logprobs(planted_model(), trials)
    assert found["gold_logprob"]["change"] == pytest.approx(expected.mean(), abs=1e-4)
    score = found["top_heads_score"]
    assert (score["n"], score["after"] / score["before"]) == (80, pytest.approx(0.65, abs=0.01))
    assert [each["head"] for each in found["lost_most"]] == [str(PLANTED)]
    assert every_file(base) == untouched

    # The second run's own ranking is that of a plain detection.
    own = locos.load_scores(after)
    assert (own.trials, own.values.max()) == (40, pytest.approx(1.2 * score["before"], rel=0.01))
    again = commands.locos("compare", base, folder, "-o", after, "--json")
    assert (again.json(), computed(again, "Detecting")) == (found, 0)
    assert commands.locos("compare", base, after, "--json").json() == found
    assert "Verdict: damaged" in commands.locos("compare", base, after).stdout.splitlines()[-1]

    in_python = locos.compare(base, model, tokenizer=planted_tokenizer(), progress=False)
    assert in_python.verdict == locos.compare(base, after).verdict == "damaged"
    assert in_python.to_dict()["top_heads_score"] == pytest.approx(score)
    (row,) = (r for r in in_python.to_table() if Head(r["layer"], r["head"]) == PLANTED)
    assert row["score_b"] == pytest.approx(score["after"])

    page = tmp_path / "page.html"
    reported = succeeds("report", base, base, after, "-o", page, "--json").json()["comparison"]
    *_, accuracy, _, _ = reported["regression"]
    assert (accuracy["verdict"], accuracy["length"], accuracy["change"]) == ("damaged", None, -0.5)
    shown = page.read_text("utf-8").partition('id="compared"')[2]
    assert shown.index(">unharmed<") < shown.index(">damaged<") < shown.index("change in accuracy")
    (chart,) = trajectory(load_reports([Run.open(path) for path in (base, base, after)]))
    assert [row["change"] for row in chart.panels[0].rows()] == [0, 0, -0.5]


def test_two_independent_runs_are_scored_on_the_trials_that_both_passed(base, tmp_path):
    folder, after = saved(weakened(0.1, 0.1, 1, 1), tmp_path / "model"), tmp_path / "after"
    succeeds("detect", folder, "-o", after, "--probes", base.parent / "rows.jsonl", "--holdout", 0)
    ranked = (after / "scores/locos.csv").read_bytes()
    found = commands.locos("compare", base, after, "--json").json()
    assert (found["verdict"], found["top_heads_score"]["n"]) == ("damaged", 40)
    assert found["top_heads_score"]["change"] == pytest.approx(0, abs=1e-5)
    assert found["lost_most"] == []
    assert f"`locos compare {base} {folder}` scores the lost" in found["notes"][0]
    # With the model at hand, the failed trials are scored too.
    found = commands.locos("compare", base, folder, "-o", after, "--json").json()
    assert (found["top_heads_score"]["n"], found["notes"]) == (80, [])
    assert (after / "scores/locos.csv").read_bytes() == ranked


def test_a_model_that_fails_every_trial_is_damaged(base, tmp_path):
    folder, after = saved(weakened(0, 0, 0, 0), tmp_path / "model"), tmp_path / "after"
    result = commands.locos("compare", base, folder, "-o", after, "--json")
    found = result.json()
    assert (result.status, found["accuracy"]["change"]) == (3, -1)
    assert (found["top_heads_score"]["after"], found["top_heads_score"]["n"]) == (0, 80)
    assert locos.compare(base, after).verdict == "damaged"
    text = succeeds("report", base, base, after, "-o", tmp_path / "page.html").stdout
    first, second = text.splitlines()[2:4]
    assert " unharmed " in first and " damaged " in second and "top head's score" in text


def test_a_clear_but_tiny_fall_in_log_probability_is_no_damage(base, tmp_path):
    folder = saved(weakened(*[0.998] * 4), tmp_path / "model")
    found = succeeds("compare", base, folder, "-o", tmp_path / "after", "--json").json()
    assert found["gold_logprob"]["ci_high"] < 0
    assert found["verdict"] == "unharmed"
    strict = succeeds("compare", base, tmp_path / "after", "--max-drop", 0.01, "--json")
    assert strict.json()["verdict"] == "cannot be told"
    assert "of 1 point is neither shown nor ruled out: more rows" in strict.json()["sentence"]


def test_an_adapter_is_measured_as_its_merged_model(base, tmp_path):
    adapted = get_peft_model(planted_model(), LoraConfig(r=8, target_modules=["o_proj"]))
    layer = adapted.base_model.model.model.layers[0].self_attn.o_proj
    columns = slice(PLANTED.head * WIDTH, (PLANTED.head + 1) * WIDTH)
    with torch.no_grad():
        layer.lora_A["default"].weight.copy_(torch.eye(4 * WIDTH)[columns])
        layer.lora_B["default"].weight.copy_(-0.9 * layer.base_layer.weight[:, columns])
    adapted.peft_config["default"].base_model_name_or_path = str(base.parent / "model")
    adapted.save_pretrained(tmp_path / "adapter")
    result = commands.locos("compare", base, tmp_path / "adapter", "--json")
    score = result.json()["top_heads_score"]
    assert (result.status, score["after"] / score["before"]) == (3, pytest.approx(0.1, abs=0.01))


def test_scores_from_python_are_compared_with_a_model_that_was_changed_since():
    tokenizer, quiet = planted_tokenizer(), {"progress": False}
    scores = locos.detect(planted_model(), tokenizer, ROWS[:16], **quiet)
    for model, verdict in ((planted_model(), "unharmed"), (weakened(0, 0, 0, 0), "damaged")):
        assert locos.compare(scores, model, tokenizer=tokenizer, **quiet).verdict == verdict
    assert locos.compare(scores, scores["wu"]).verdict is None


def test_what_cannot_be_compared_is_refused(base, tiny_original, tmp_path):
    model, other = base.parent / "model", saved(two_step_model(), tmp_path / "model")
    assert "one shape" in refused("compare", base, other, "-o", tmp_path / "after")
    assert not (tmp_path / "after").exists()
    assert "would change" in refused("compare", base, model, "-o", base)
    assert "leave out -o" in refused("compare", base, base, "-o", tmp_path / "after")
    assert "--max-drop" in refused("compare", base, base, "--max-drop", 5)
    reseeded = shutil.copytree(tiny_original, tmp_path / "reseeded")
    manifest = commands.manifest(reseeded)
    manifest["settings"]["seed"] = 1
    (reseeded / "run.json").write_text(json.dumps(manifest))
    assert "no trial in common" in refused("compare", tiny_original, reseeded)


def test_a_run_gains_lengths_and_is_compared_at_each(tiny_folder, tiny_run, tmp_path):
    succeeds(*ablation(tiny_run))
    earlier = lines(tiny_run / "ablation_outputs.jsonl")
    after, untouched = tmp_path / "after", commands.results(tiny_run)
    assert "context" in refused(*ablation(tiny_run, "--ablation-lengths", 10**6))
    assert commands.results(tiny_run) == untouched

    grown = succeeds(*ablation(tiny_run, "--ablation-lengths", "400,500"))
    assert computed(grown, "Ablating") == 3 * 4
    outputs = lines(tiny_run / "ablation_outputs.jsonl")
    assert [each for each in outputs if each["prompt_tokens"] <= 400 and each in earlier] == earlier
    # Neither the first command nor one without --trials changes the number of trials.
    succeeds(*detection(tiny_folder, tiny_run))
    repeated = succeeds("ablate", tiny_run, "--heads", "locos", "--k", 2, "--mode", "output-zero")
    assert computed(repeated, "Ablating") == 0
    succeeds(*detection(tiny_folder, tiny_run, "--ablation-lengths", 450))
    assert commands.manifest(tiny_run)["settings"]["added_lengths"] == [450, 500]
    succeeds(*ablation(tiny_run))

    result = succeeds("compare", tiny_run, tiny_folder, "-o", after, "--json")
    found = result.json()
    assert found["verdict"] == "unharmed"
    sizes = {each["length"]: each["gold_logprob"]["n"] for each in found["lengths"]}
    assert sizes == {400: 12 + 4, 450: 4, 500: 4}
    assert found["gold_logprob"]["change"] == pytest.approx(0, abs=1e-4)
    # It costs one detection and one round of answers.
    assert [computed(result, stage) for stage in ("Detecting", "Ablating", "Control")] == [
        12,
        12,
        0,
    ]
    succeeds("report", after)


def test_a_longer_chat_template_gets_room_and_is_noted(tmp_path):
    model, before = save_tiny(tmp_path / "model"), tmp_path / "before"
    succeeds("detect", model, "-o", before, "--forced", "--trials", 8, "--lengths", 300)
    template = model / "chat_template.jinja"
    template.write_text("You are a careful reader. " * 20 + template.read_text())
    found = commands.locos("compare", before, model, "--json").json()
    assert (found["gold_logprob"]["n"], found["accuracy"]["change"]) == (8, None)
    assert "chat template differs" in " ".join(found["notes"])


def test_a_forced_run_is_judged_without_accuracy_and_no_trial_counts_twice(base, tmp_path):
    run, rows = tmp_path / "run", base.parent / "rows.jsonl"
    model = saved(weakened(*[0.998] * 4), tmp_path / "model")
    succeeds(
        "detect", base.parent / "model", "-o", run, "--probes", rows, "--holdout", 0, "--forced"
    )
    found = succeeds("compare", run, model, "--json").json()
    assert found["verdict"] == "unharmed" and "accuracy" not in found["sentence"]
    (note,) = found["notes"]
    assert f"`locos ablate {run} --k 0`" in note and "held-out" not in note

    printed = succeeds("ablate", run, "--k", 0).stdout
    assert "intact" in printed and not any(w in printed for w in ("RQ", "random", "Warning"))
    assert not any(name.startswith("rq") for name in (c.name for c in charts(reports_of(run))))
    found = succeeds("compare", run, model, "--json").json()
    assert {found[name]["n"] for name in ("accuracy", "gold_logprob", "top_heads_score")} == {80}
    assert "On 80 trials" in found["sentence"] and not found["notes"]


def reports_of(run):
    return load_reports([Run.open(run)])


def test_generated_probes_that_are_not_held_out_count_once(tiny_folder, tmp_path):
    succeeds(*detection(tiny_folder, run := tmp_path / "run", "--holdout", 0, "--trials", 4))
    succeeds("ablate", run, "--k", 0, "--trials", 4, "--max-new-tokens", 1)
    assert succeeds("compare", run, run, "--json").json()["gold_logprob"]["n"] == 4


def test_an_interval_that_excludes_0_without_a_verdict_is_explained(base, tmp_path):
    trials = lines(shutil.copytree(base, after := tmp_path / "after") / "trials.jsonl")
    lost = [trial | {"correct": False} for trial in trials[:5]]
    commands.write_lines(after / "trials.jsonl", lost + trials[5:])
    found = succeeds("compare", base, after, "--json").json()
    assert (found["verdict"], found["accuracy"]["ci_high"] < 0) == ("cannot be told", True)
    assert "`damaged` needs p < 0.05 in a sign-flip test, and p is 0.062" in found["sentence"]
