"""The paper's protocol, scaled down, and the commands of its manifest."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

from locos._files import read_csv
from locos._presets import preset_named
from locos._report import figures

from support.commands import lines, refused, succeeds, table
from support.shared import shared
from support.tiny import save_tiny, tiny_config, tiny_tokenizer

MANIFEST = yaml.safe_load((Path(__file__).parents[2] / "experiments/manifest.yaml").read_text())
SMALL_DETECTION = ["--forced", "--trials", 6, "--lengths", 180, "--ablation-lengths", 200]
SMALL_ANSWERS = ["--max-new-tokens", 2]
SMALL_STUDY = [*SMALL_DETECTION, *SMALL_ANSWERS, "--preset", "paper"]
SMALL_STUDY += ["--ablation-trials", 3, "--k", 2, "--draws", 1]
COMBINED = ["consensus", "locos-only", "wu-only"]
PLACES = ["Oslo", "Lima", "Kyiv", "Doha", "Bern", "Riga", "Baku", "Suva"]


def data_sets():
    """A few rows of our own in each data set's published format, by the end of its path."""
    needle = {
        "id": "1",
        "needle": "{CHAR} lives by {1}.",
        "questions": {"onehop": "Who has been to {2}?"},
        "character_set": ["Maya", "Omar", "Ivan"],
        "tests": {p: {"input_args": [f"the {p} gate", p]} for p in PLACES},
        "task_template": "Read: {haystack}\n\nQuestion: {question}",
    }
    popqa = ["question\tpossible_answers\ts_pop\to_pop\tobj"]
    popqa += [f'Where is {p}?\t"[""{p}land""]"\t{i}\t{i}\t{p}land' for i, p in enumerate(PLACES)]
    musique = [
        {
            "id": place,
            "paragraphs": [
                {"title": place, "paragraph_text": "It is cold.", "is_supporting": True}
            ],
            "question": "What is it like?",
            "answer": "cold",
            "answer_aliases": [],
            "answerable": True,
        }
        for place in PLACES
    ]
    stories = [{"input": f"Maya went to {p}.", "question": "Where?", "target": p} for p in PLACES]
    return {
        "needle_set.json": json.dumps([needle]),
        ".txt": "The rain fell all day. Nobody went out.\n\n" * 40,
        "test.tsv": "\n".join(popqa),
        "dev.jsonl": "\n".join(map(json.dumps, musique)),
        "0k.json": json.dumps(stories),
    }


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Stands in for the Hub, and gives the manifest's placeholders."""

    def download(_repo, filename, **_):
        end, text = next(item for item in data_sets().items() if filename.endswith(item[0]))
        file = tmp_path / f"hub-{end}"
        file.write_text(text)
        return str(file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    row = {"needle": "Tea is best at noon.", "question": "When?", "real_needle": "at noon"}
    (tmp_path / "needles.jsonl").write_text(json.dumps(row))
    lens = {f"{layer}.weight": torch.eye(32) * 0.1 for layer in range(3)}
    save_file(lens, tmp_path / "lens.safetensors")
    monkeypatch.chdir(tmp_path)
    return {"NEEDLES": "needles.jsonl", "LENS": "lens.safetensors"}


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr("locos._run.sources.CALIBRATION_PROMPTS", 3)


@pytest.fixture(autouse=True)
def one_drawing(monkeypatch):
    """Every chart is worked out, but only the first is drawn. tests/report draws them all."""
    drawn = {}

    def once(name, key):
        real = getattr(figures, name)

        def first(*args, **options):
            if (name, key(args)) not in drawn:
                drawn[name, key(args)] = real(*args, **options)
            return drawn[name, key(args)]

        monkeypatch.setattr(figures, name, first)

    once("_figure", lambda _: None)
    once("_saved", lambda args: args[1])


def values(run, metric):
    rows = (row for row in read_csv(run / "ablation.csv") if row["metric"] == metric)
    return {(row["task"], row["heads"], int(row["k"])): float(row["value"]) for row in rows}


def test_a_dry_run_plans_the_published_numbers_of_trials(tmp_path, monkeypatch):
    monkeypatch.setattr("locos._run.dry_run._SAMPLE", 2)
    needles = shared("data/nolima/needle_set.json")
    probes = f"nolima={needles},niah={shared('data/niah/needles.jsonl')}"
    folder = tmp_path / "model"
    tiny_config(max_position_embeddings=8192).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    result = succeeds(
        *("study", folder, "-o", "unused", "--preset", "paper", "--dry-run", "--json"),
        *("--probes", probes, "--tasks", "probes"),
    )
    trials = {stage["name"]: stage["trials"] for stage in result.json()["stages"]}
    assert (trials["detection"], trials["ablation"]) == (9600, 800)
    assert "non-commercial" in result.stderr
    assert "will be refused" in result.stderr


def test_the_short_preset_is_the_authors_second_protocol():
    settings = preset_named("paper-short").detection({})
    assert (settings.trials, settings.names, settings.depths) == (200, 1, 10)
    assert (len(settings.lengths), settings.lengths[0], settings.lengths[-1]) == (20, 1000, 50_000)


def test_the_whole_preset_runs(inputs, tmp_path):
    model, run = save_tiny(tmp_path / "model", "qwen3"), tmp_path / "run"
    probes = f"nolima,niah={inputs['NEEDLES']}"
    result = succeeds("study", model, "-o", run, *SMALL_STUDY, "--seeds", 2, "--probes", probes)

    accuracy, sampled = values(run, "accuracy"), "+thinking+T0.6+p0.95+k20"
    rq1 = ["locos", "attention", "wu", "wu@niah", "bottom", "random"]
    assert {heads for task, heads, _ in accuracy if task == "probes"} == {"none", *rq1}
    for task in ("cities", "popqa", "arithmetic", "parametric"):
        assert (task, "locos", 2) in accuracy
    for task in ("musique:steps", "babilong:steps"):
        assert (task + sampled, "wu@niah", 2) in accuracy
    assert values(run, "loss")["text", "locos", 2] != values(run, "loss")["text", "none", 0]
    assert ("probes", "bottom", 2) in values(run, "contribution")
    assert "Nothing was held out" in result.stdout
    assert "Qwen3-8B" in result.stdout
    # The probes and the text share their means. Each of the five other tasks has its own.
    assert len(re.findall(r"^Calibrating: (\d+)/\1 ", result.stderr, re.MULTILINE)) == 6


@pytest.mark.parametrize(
    ("family", "sampled"), [("gemma3", "+T1+p0.95+k64"), ("olmo3", "+T1+p0.95")]
)
def test_each_family_samples_as_the_authors_do(family, sampled, inputs, tmp_path):
    model, run = save_tiny(tmp_path / "model", family), tmp_path / "run"
    part = "--tasks", "babilong:steps", "--heads", "locos", "--seeds", 1
    succeeds("study", model, "-o", run, *SMALL_STUDY, *part)
    assert ("babilong:steps+thinking" + sampled, "locos", 2) in values(run, "accuracy")


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "olmo3"])
def test_the_manifest_samples_as_the_preset_does(family):
    words = MANIFEST["sampling"][family].split()
    given = {
        f[2:].replace("-", "_"): float(v) for f, v in zip(words[::2], words[1::2], strict=True)
    }
    rq5 = preset_named("paper").ablations({}, "nolima", family)[-1]
    assert {name: getattr(rq5, name) for name in ("temperature", "top_p", "top_k")} == {
        "top_k": 0
    } | given


def test_every_command_of_the_manifest_runs(tiny_folder, inputs):
    commands = [c for figure in MANIFEST["figures"].values() for c in figure["commands"]]
    names = inputs | {"MODEL": str(tiny_folder), "SAMPLING": MANIFEST["sampling"]["qwen3"]}
    for command in [*dict.fromkeys(commands), MANIFEST["draw"]]:
        for name, value in names.items():
            command = command.replace(name, value)
        _, *words = shlex.split(command)
        # Of an option given twice, the later counts.
        smaller = {
            "detect": [*SMALL_DETECTION, *SMALL_ANSWERS],
            "ablate": ["--trials", 2, "--k", 4, "--draws", 1, *SMALL_ANSWERS],
            "report": [],
        }
        succeeds(*words, *smaller[words[0]])
    sets = {s["heads"]: set(s["ablated"]) for s in lines(Path("RUN/ablation_heads.jsonl"))}
    scored = {
        f"{r['layer']}-{r['head']}"
        for r in table(Path("RUN/scores/wu@niah.csv"))
        if float(r["score"])
    }
    ours, wu = sets["locos"], sets["wu@niah"] & scored
    assert [sets[name] for name in COMBINED] == [ours & wu, ours - wu, wu - ours]
    accuracy = values(Path("RUN"), "accuracy")
    assert all((task, name, 4) in accuracy for task in ("probes", "niah") for name in COMBINED)
    assert ("probes", "locos-lens", 4) in accuracy
    assert Path("RUN-patching/scores/patching.csv").exists()
    assert list(Path("figures").glob("*.pdf"))
    assert len(MANIFEST["models"]) == 6


def test_a_further_probe_set_scores_as_it_would_alone(tiny_folder, tmp_path):
    options = ["--forced", "--trials", 8, "--lengths", 200, "--detectors", "wu,locos"]
    both, alone = tmp_path / "both", tmp_path / "alone"
    succeeds("detect", tiny_folder, "-o", both, *options)
    succeeds("ablate", both, "--k", 1, "--trials", 4, "--heads", "locos")
    succeeds("detect", tiny_folder, "-o", both, *options, "--probes", "builtin,niah")
    succeeds("detect", tiny_folder, "-o", alone, *options, "--probes", "niah", "--holdout", 0)
    assert read_csv(both / "scores/locos@niah.csv") == read_csv(alone / "scores/locos.csv")
    assert (both / "scores/trials@niah.jsonl").read_text() == (alone / "trials.jsonl").read_text()
    assert (both / "ablation.csv").exists()


def test_an_unknown_task_is_refused_before_the_model_is_loaded(tmp_path):
    message = refused("study", "no/such-model", "-o", tmp_path / "run", "--tasks", "citys")
    assert "citys" in message
    assert "cities" in message
