"""A detector with no gate scores every trial, whatever the replies."""

import pytest

import locos

from support.commands import manifest, succeeds, write_lines
from support.scripted import replying
from support.tiny import shared_model, tiny_tokenizer
from support.tiny_trials import rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENIZER = tiny_tokenizer()
UNGATED = ["patching", "atp", "window", "qr", "locos-joint"]


def detect(detectors, **options):
    with replying(TOKENIZER, lambda _: "Nobody"):
        return locos.detect(shared_model(), TOKENIZER, rows()[:2], detectors, **options)


@pytest.mark.parametrize("name", UNGATED)
def test_wrong_replies_give_the_scores_of_supplied_ones(name):
    found = detect(name)
    assert found.trials == 2
    assert found.values == pytest.approx(detect(name, forced=True).values, abs=1e-5)


def test_a_gated_detector_beside_it_is_said_to_have_no_scores():
    with pytest.warns(UserWarning, match="locos, which has no scores. 0 of 2 passed"):
        assert detect(["atp", "locos"]).trials == 2


def test_such_a_run_is_reported_exported_and_ablated(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "p.jsonl", rows())
    options = "--probes", probes, "--holdout", 0, "--max-new-tokens", 2, "--device", "cpu"
    succeeds("detect", tiny_folder, "-o", run, *options, "--detectors", "locos,atp")
    detection = manifest(run)["detection"]
    assert (detection["passed"], detection["detectors"]) == (0, ["atp"])
    succeeds("ablate", run, "--k", 1, "--heads", "atp,layer-random", "--draws", 1)
    succeeds("report", run, "-o", tmp_path / "page.html")
    for form in ("qrhead", "retrieval-head", "locos-json"):
        succeeds("export", run, "--format", form, "--k", 2, "-o", tmp_path / form)
    assert locos.load_heads(tmp_path / "qrhead") == locos.load_scores(run).top(2)


def test_its_scores_by_trial_are_of_all_trials_and_can_be_traced():
    asked = rows()[:2]
    with replying(TOKENIZER, lambda _: asked[1]["answer"]):
        found = locos.detect(shared_model(), TOKENIZER, asked, ["atp", "locos"])
        best = found.best_trials("0-0")
        traced = [locos.trace(shared_model(), TOKENIZER, row, ["0-0"]).reply for row in best]
    assert (len(found.by_trial), len(found["locos"].by_trial)) == (2, 1)
    assert found.by_trial.mean(0) == pytest.approx(found.values, abs=1e-6)
    assert {row["id"]: row["score"] for row in best} == {
        "row-1": found.by_trial[0, 0],
        "row-2": found.by_trial[1, 0],
    }
    assert traced == [asked[1]["answer"]] * 2
